"""`data=separate_passes`: Fashion-MNIST with separate positive and negative splits, for `task=forward_forward`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

import core

if TYPE_CHECKING:  # validation evaluates annotations, and evaluating `core.Data` would import TensorFlow
    from core import Data


def load(path: Path | None = None, val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1) -> Data:
    """Load Fashion-MNIST under the split names that select positive or negative labels.

    Args:
        path: Directory with the four `*-ubyte.gz` files. Defaults as in `core.fashion_mnist`.
        val_fraction: Fraction of the training images to hold out for validation.

    Returns:
        The training splits `positive` and `negative`, the validation splits `val_positive`, `val_negative` and `val`,
        and the test split.
    """
    data = core.fashion_mnist(path, val_fraction)
    return core.Data(
        train=dict.fromkeys(["positive", "negative"], data.train),
        val=dict.fromkeys(["val_positive", "val_negative", "val"], data.val["val"]),
        test=data.test,
        classes=data.classes,
    )
