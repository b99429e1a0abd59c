"""Writes the inputs, targets and outputs of an evaluation as a dataset, and loads such datasets."""

from hooktrain_saveback.loading import load, read
from hooktrain_saveback.plugin import SaveBack

__all__ = ["SaveBack", "load", "read"]
