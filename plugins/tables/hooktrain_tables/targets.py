"""Infers whether the target column is for classification or regression, and encodes it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from core import UsageError
from hooktrain_tables.features import CategoricalFeature, to_integer_codes
from hooktrain_tables.fitting import fit_categorical
from hooktrain_tables.messages import format_list, format_list_override, format_location, quote_value
from hooktrain_tables.parsing import ParsedTable
from hooktrain_tables.settings import Settings

type TargetArray = NDArray[Any]
"""float32 values for regression, or int32 class indices for classification."""

MAX_INFERRED_INTEGER_CLASSES = 20


@dataclass(frozen=True)
class Target:
    """The encoding of the target column.

    The field names are keys of the `fitted` JSON in run directories, so they must not change.

    Attributes:
        name: The column name.
        classes: The original labels, as strings or numbers, or None for regression.
        keeps_case: Whether string labels are case-sensitive.
    """

    name: str
    classes: list[Any] | None
    keeps_case: bool = False

    @classmethod
    def fit(cls, table: ParsedTable, settings: Settings) -> Self:
        """Fit the encoding on all rows of `table`, as `settings.kind` specifies.

        Raises:
            UsageError: The target is constant, or has more classes than `data.max_categories`.
        """
        name, values = table.schema.target_name, table.targets
        assert name is not None and values is not None
        if table.schema.target_type == "category":
            feature = fit_categorical(table, name, to_integer_codes(values), settings)
            target = cls(name, feature.values, feature.keeps_case)
        elif settings.kind == "regression" or (settings.kind == "auto" and (values % 1).any()):
            target = cls(name, None)
        else:
            unique_values = np.unique(values)
            if settings.kind == "classification" and len(unique_values) > settings.max_categories:
                raise UsageError(
                    f'"{name}" has {len(unique_values):,} classes, '
                    f"but data.max_categories is {settings.max_categories:,}."
                )
            # In a short table, counts and prices also have few distinct values, so class labels must repeat.
            max_class_count = min(MAX_INFERRED_INTEGER_CLASSES, max(2, len(values) // 2))
            if settings.kind == "classification" or len(unique_values) <= max_class_count:
                target = cls(name, [int(value) if value % 1 == 0 else value for value in unique_values.tolist()])
            else:
                target = cls(name, None)
        if values.min() == values.max() or (target.classes and len(target.classes) == 1):
            raise UsageError(
                f'{table.reader.path}, column "{name}": every row has the same value. '
                "The target needs at least two distinct values."
            )
        return target

    @property
    def is_text(self) -> bool:
        return self.classes is not None and isinstance(self.classes[0], str)

    def to_feature(self) -> CategoricalFeature:
        """Return the categorical feature that maps string labels to class indices."""
        return CategoricalFeature(self.name, self.classes or [], self.keeps_case)

    def encode(self, table: ParsedTable) -> TargetArray | None:
        """Encode the targets of `table`.

        Returns:
            Unscaled float32 values for regression, int32 class indices for classification, or None if `table` has no
            target column.

        Raises:
            UsageError: A label is not in `classes`, or a regression target overflows float32.
        """
        name, values = table.schema.target_name, table.targets
        if name is None or values is None:
            return None
        if self.classes is None:
            if (is_too_large := np.abs(values) > np.finfo(np.float32).max).any():
                row_index = is_too_large.argmax()
                location = format_location(table.reader.path, table.row_numbers[row_index], name)
                raise UsageError(f"{location}: {values[row_index]:g} is beyond the range of float32. Scale the column.")
            return values.astype(np.float32)
        if self.is_text:
            labels = table.vocabularies[name].values
            class_indices = self.to_feature().get_indices(labels)[to_integer_codes(values)]
        else:
            class_indices = np.searchsorted(self.classes, values)
            class_indices[np.take(self.classes, class_indices, mode="clip") != values] = -1
        if (is_unknown := class_indices < 0).any():
            row_index = is_unknown.argmax()
            label = labels[int(values[row_index])] if self.is_text else f"{values[row_index]:.15g}"
            raise UsageError(
                f"{format_location(table.reader.path, table.row_numbers[row_index], name)}: {quote_value(label)} "
                f"is not among the classes of the training rows: {format_list(self.classes, 12)}.\n"
                "Correct it or delete the row. "
                f"To predict without scoring, pass {format_list_override('drop', name)} to core.evaluate."
            )
        return class_indices.astype(np.int32)

    def format_summary(self, settings: Settings) -> str:
        """Return the line that reports the task, with a `data.kind` hint if it was inferred from numbers."""
        if self.classes is None:
            summary, other_kind = f'Regression of "{self.name}"', "classification"
        else:
            summary = f'Classification of "{self.name}" into {len(self.classes):,} classes: {format_list(self.classes)}'
            other_kind = "regression"
        return f"{summary} (or set data.kind={other_kind})" if settings.kind == "auto" and not self.is_text else summary
