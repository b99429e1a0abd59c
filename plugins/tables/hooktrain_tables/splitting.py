"""Splits a table into training, validation and test rows, stratified by target."""

from collections.abc import Mapping

import numpy as np

from core import UsageError
from hooktrain_tables.columns import Mask
from hooktrain_tables.targets import TargetArray

QUANTILE_COUNT = 10


def split_stratified(targets: TargetArray, fractions: Mapping[str, float], seed: int) -> dict[str, Mask]:
    """Assign each row to a split. Every class keeps at least one training row.

    Args:
        targets: Integer class indices, or float regression targets, which are stratified by decile.
        fractions: The fraction of rows for each split other than "train".
        seed: The seed of the shuffle.

    Returns:
        The row mask of "train" and of each split in `fractions`.

    Raises:
        UsageError: There are too few rows for a split.
    """
    row_count, is_classification = len(targets), targets.dtype.kind == "i"
    quantiles = np.arange(1, QUANTILE_COUNT) / QUANTILE_COUNT
    strata = targets if is_classification else np.searchsorted(np.quantile(targets, quantiles), targets)
    strata = strata.astype(np.min_scalar_type(strata.max()))  # NumPy radix-sorts small integer types
    # Unlike Generator, RandomState produces the same stream in every NumPy version.
    candidate_rows = np.random.RandomState(seed).permutation(row_count)
    candidate_rows = candidate_rows[np.argsort(strata[candidate_rows], kind="stable")]
    if is_classification:  # reserve the first row of each class for training
        class_sizes = np.bincount(strata)
        candidate_rows = np.delete(candidate_rows, np.cumsum(class_sizes) - class_sizes)

    masks = {"train": np.ones(row_count, bool)}
    # "test" is sampled before "val", so that the test rows do not depend on `val_fraction`.
    for name in sorted(fractions):
        split_size = max(1, round(row_count * fractions[name]))
        if split_size + (not is_classification) > len(candidate_rows):
            raise UsageError(
                f"{row_count} rows are too few to hold out {split_size} for the {name} split.\n"
                f"Decrease data.{name}_fraction, or set it to 0."
            )
        # The candidates are sorted by stratum, so evenly spaced indices take the same fraction of each stratum.
        indices = (2 * np.arange(split_size) + 1) * len(candidate_rows) // (2 * split_size)
        masks[name] = np.zeros(row_count, bool)
        masks[name][candidate_rows[indices]] = True
        masks["train"] &= ~masks[name]
        candidate_rows = np.delete(candidate_rows, indices)
    return {name: masks[name] for name in ("train", *fractions)}
