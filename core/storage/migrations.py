"""Converts what earlier formats stored to the current format. Files are converted in memory, and never rewritten."""

from typing import Any


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format"] == 1:
        # These runs read one batch of a `tf.data` pipeline before training. That advanced its shuffles and set the
        # length of its chunks, so resuming must repeat it. They also applied `trainer.precision` to every layer.
        return manifest | {"probes_pipeline": True, "overrides_pinned_dtypes": True}
    return manifest
