"""Groups the metrics that `core.PerClass` reports into tables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

type EvaluationArrays = Mapping[str, NDArray[np.floating]]
"""`Evaluation.arrays`: the non-scalar results of one split, by name."""

_METRIC_NAMES = ("precision", "recall", "f1")


@dataclass(frozen=True)
class ClassTable:
    """The per-class metrics of one model output on one split.

    Attributes:
        title: The split's name, followed by the output's name if the model has several outputs.
        metrics_by_class: Precision, recall and F1, by class name.
        macro_averages: Macro-averaged precision, recall and F1.
        confusion_matrix: Counts by true class (rows) and predicted class (columns), if available.
    """

    title: str
    metrics_by_class: dict[str, list[float]]
    macro_averages: list[float]
    confusion_matrix: NDArray[np.floating] | None

    def list_misclassifications(self, max_count: int) -> list[tuple[str, str, float]]:
        """List the largest nonzero off-diagonal cells of `confusion_matrix`, which must not be None.

        Args:
            max_count: Maximum number of cells to return.

        Returns:
            The true class, the predicted class and the count of each cell, most frequent first.
        """
        assert self.confusion_matrix is not None
        class_names = list(self.metrics_by_class)
        errors = self.confusion_matrix - np.diag(self.confusion_matrix.diagonal())
        cells = zip(*np.unravel_index(np.argsort(-errors, None, "stable")[:max_count], errors.shape), strict=True)
        return [
            (class_names[row], class_names[column], errors[row, column]) for row, column in cells if errors[row, column]
        ]


def build_class_tables(split: str, metrics: Mapping[str, float], arrays: EvaluationArrays) -> Iterator[ClassTable]:
    """Build the per-class tables of one split.

    Args:
        split: Name of the split.
        metrics: The split's metrics. With several model outputs, each name is prefixed with its output's name.
        arrays: The split's non-scalar results.

    Yields:
        One table for each model output that has per-class metrics.
    """
    for prefix in [name.removesuffix("macro_f1") for name in metrics if name.endswith("macro_f1")]:
        class_names = [name.removeprefix(f"{prefix}f1/") for name in metrics if name.startswith(f"{prefix}f1/")]
        if class_names:
            yield ClassTable(
                f"{split} {prefix.rstrip('_')}".strip(),
                {name: [metrics[f"{prefix}{metric}/{name}"] for metric in _METRIC_NAMES] for name in class_names},
                [metrics[f"{prefix}macro_{metric}"] for metric in _METRIC_NAMES],
                arrays.get(f"{prefix}confusion"),
            )
