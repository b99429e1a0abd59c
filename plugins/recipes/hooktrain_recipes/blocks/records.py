"""A record converter for the `saveback` plugin."""

from typing import Any

import numpy as np


def convert(record: dict[str, Any]) -> dict[str, Any]:
    """Convert one example to the record to save.

    Args:
        record: The example's `input`, `target` and `output` logits.

    Returns:
        The `image`, the true `digit`, the predicted digit as `guess`, and its softmax probability as `confidence`.
    """
    logits = np.asarray(record["output"], "float64")
    return {
        "image": record["input"],
        "digit": int(record["target"]),
        "guess": int(logits.argmax()),
        "confidence": float(1 / np.exp(logits - logits.max()).sum()),
    }
