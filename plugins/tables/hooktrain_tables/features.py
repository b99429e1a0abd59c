"""The encoding of each column, fitted on the training rows.

The dataclass field names are keys of the `fitted` JSON in run directories, so they must not change.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from core import UsageError
from hooktrain_tables.columns import ColumnType, FloatArray
from hooktrain_tables.settings import Fill

SECONDS_PER_DAY = 86_400.0
_DATE_PERIODS = (SECONDS_PER_DAY, 7 * SECONDS_PER_DAY, 365.2425 * SECONDS_PER_DAY)


@dataclass(frozen=True)
class NumericFeature:
    """Encodes a number or timestamp as one standardized input, plus a sine and a cosine for each period.

    Attributes:
        name: The column name.
        is_date: Whether the values are Unix timestamps.
        mean: The training mean.
        factor: The reciprocal of the training standard deviation. It is 0 for a constant column, because the model
            was never trained on any other value.
        periods: The cycle lengths in seconds, for a date.
        median: The training median, if `data.fill` was "median".
        fill: The value that replaces an empty cell, or None if empty cells are errors.
    """

    name: str
    is_date: bool
    mean: float
    factor: float
    periods: list[float] = field(default_factory=list)
    median: float | None = None
    fill: float | None = None

    @classmethod
    def fit(cls, name: str, is_date: bool, values: FloatArray, fill: Fill) -> Self:
        """Fit the feature.

        Args:
            name: The column name.
            is_date: Whether `values` are Unix timestamps.
            values: The non-empty values of the training rows.
            fill: The `data.fill` setting.

        Raises:
            UsageError: The standard deviation overflows.
        """
        is_constant = values.min() == values.max()
        with np.errstate(over="ignore", invalid="ignore"):
            mean, std = float(values.mean()), float(values.std())
        if not math.isfinite(std):
            raise UsageError(f'The column "{name}" has values too large to standardize, up to {abs(values).max():g}.')
        # A cycle can be learned only if the training rows span a full period and differ in phase.
        periods = [
            period for period in _DATE_PERIODS if is_date and np.ptp(values) >= period and np.ptp(values % period) > 0
        ]
        median = float(np.median(values)) if fill == "median" else None
        factor = 0.0 if is_constant or not std else 1 / std
        return cls(name, is_date, mean, factor, periods, median).apply_fill(fill)

    def apply_fill(self, fill: Fill) -> Self:
        """Return the feature with the `data.fill` setting applied. None leaves it unchanged.

        Raises:
            UsageError: `fill` is "median", but the feature was fitted without a median.
        """
        if fill is None:
            return self
        if fill == "median" and self.median is None:
            raise UsageError('data.fill is "median", but the run stored no medians. Set it to mean or a number.')
        fill_value = self.median if fill == "median" else self.mean if fill == "mean" or self.is_date else float(fill)
        return replace(self, fill=fill_value)

    @property
    def column_type(self) -> ColumnType:
        return "date" if self.is_date else "number"

    @property
    def width(self) -> int:
        """The number of model inputs."""
        return 1 + 2 * len(self.periods)

    def encode(self, values: FloatArray, out: NDArray[np.float32]) -> None:
        """Write the encoding of `values` to `out`, of shape `(width, len(values))`."""
        if self.fill is not None:
            values = np.where(np.isnan(values), self.fill, values)
        out[0] = (values - self.mean) * self.factor
        for i, period in enumerate(self.periods):
            angles = values % period * (math.tau / period)
            out[1 + 2 * i], out[2 + 2 * i] = np.sin(angles), np.cos(angles)


@dataclass(frozen=True)
class CategoricalFeature:
    """One-hot encodes a column. A value that is absent from the training rows encodes as all zeros.

    Attributes:
        name: The column name.
        values: The categories. An empty cell is the category "".
        keeps_case: Whether categories are case-sensitive.
        takes_empty: Whether empty cells are allowed.
    """

    name: str
    values: list[str]
    keeps_case: bool = False
    takes_empty: bool = False

    @classmethod
    def fit(cls, name: str, value_counts: Mapping[str, int], is_declared: bool) -> Self:
        """Fit the feature. Values that differ only in case are merged under the most frequent variant.

        Args:
            name: The column name.
            value_counts: The number of training rows with each value.
            is_declared: Whether `data.categorical` lists the column, in which case variants are not merged.
        """
        keeps_case = is_declared and len({value.lower() for value in value_counts}) < len(value_counts)
        values_by_key: dict[str, str] = {}
        for value, _ in Counter(dict(sorted(value_counts.items()))).most_common():
            values_by_key.setdefault(value if keeps_case else value.lower(), value)
        return cls(name, [values_by_key[key] for key in sorted(values_by_key)], keeps_case)

    def apply_fill(self, fill: Fill) -> Self:
        """Return the feature with empty cells allowed, unless `fill` is None."""
        return self if fill is None else replace(self, takes_empty=True)

    @property
    def column_type(self) -> ColumnType:
        return "category"

    @property
    def width(self) -> int:
        """The number of model inputs."""
        return len(self.values)

    def get_lookup_key(self, value: str) -> str:
        """Return the key by which `value` is matched to a category."""
        return value if self.keeps_case else value.lower()

    def get_indices(self, values: Sequence[str]) -> NDArray[np.intp]:
        """Return the category index of each of `values`, or -1 for an unknown one."""
        indices = {self.get_lookup_key(category): index for index, category in enumerate(self.values)}
        return np.array([indices.get(self.get_lookup_key(value), -1) for value in values], np.intp)

    def encode(self, indices: NDArray[np.intp], out: NDArray[np.float32]) -> None:
        """Write the one-hot encoding of the category `indices` to `out`, of shape `(width, len(indices))`."""
        out[:] = np.arange(self.width)[:, None] == indices


type Feature = NumericFeature | CategoricalFeature


def deserialize_feature(fields: Mapping[str, Any]) -> Feature:
    """Rebuild a feature from its entry in `fitted["features"]`."""
    return CategoricalFeature(**fields) if "values" in fields else NumericFeature(**fields)


def to_integer_codes(values: FloatArray) -> NDArray[np.intp]:
    """Convert a parsed categorical column to integer vocabulary codes, with -1 for an empty cell."""
    return np.nan_to_num(values, nan=-1).astype(np.intp)
