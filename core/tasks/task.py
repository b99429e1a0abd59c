"""`Task`: the base class that defines what a batch's outputs and losses are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from core.common.arguments import get_init_arguments
from core.common.errors import UsageError
from core.data.batch import Batch, Nest
from core.data.splits import Data
from core.tasks.metrics import update_metric
from core.tasks.names import Spec, create_keras_object
from core.tasks.phases import Phase, parse_phases
from core.tasks.series import Derive, Evaluator, Series
from core.tasks.value_checks import ValueCheck


@dataclass(frozen=True)
class Loss:
    """One term of the loss: `scale` times the weighted mean of `values`.

    Give a value for each example or token, not their mean, so that each counts by its weight however
    the batch is divided. A single number counts once for each example.
    """

    values: tf.Tensor
    weights: tf.Tensor | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Update:
    """An optimizer, the variables that it trains, and the names of the loss terms that it minimizes, by default all."""

    optimizer: keras.Optimizer
    variables: Sequence[keras.Variable]
    losses: Sequence[str] | None = None


class Task:
    """Subclasses implement `losses`. `outputs`, `losses` and `measure` are traced into a graph.

    Args:
        model: Holds every weight that is trained and saved.
        optimizer: A Keras optimizer, its name, or a dict of `name` and arguments.
        metrics: The Keras metrics that `measure` updates.
        phases: `Phase`s, or dicts of their arguments.
        postprocess: Derives further series from the outputs, in order.
        evaluators: Python metrics over the series of a whole split.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: Spec = "adam",
        metrics: Sequence[keras.Metric] = (),
        *,
        phases: Sequence[Phase | Mapping[str, Any]] = (),
        postprocess: Sequence[Derive] = (),
        evaluators: Sequence[Evaluator] = (),
    ) -> None:
        if not isinstance(model, keras.Model):
            raise UsageError(f"The model must be a keras.Model, not {type(model).__name__}.")
        self.model, self.optimizer = model, create_keras_object("optimizers", optimizer)
        self.metrics: dict[str, keras.Metric] = {metric.name: metric for metric in metrics}
        self.phases = parse_phases(phases)
        self.phase: Phase | None = None
        """The current phase. Each phase is traced separately, so a Python `if` may test it."""
        self.split = "train"
        """While a batch is processed, the name of its split. Each split is traced separately too."""
        self.default_postprocess: list[Derive] = []
        """Series that the task adds, such as class names, unless the data or `postprocess` defines them."""
        self.postprocess = list(postprocess)
        self.evaluators = [each if isinstance(each, Evaluator) else Evaluator(each) for each in evaluators]

    def outputs(self, batch: Batch, training: bool) -> Nest:
        """Run the forward pass. Return a tensor, or a dict or tuple of tensors."""
        return self.model(batch.inputs, training=training)

    def losses(self, batch: Batch, outputs: Nest, training: bool) -> Loss | Mapping[str, Loss]:
        """Return the loss, or its terms by name. Their sum is reported as `loss`."""
        raise NotImplementedError

    def measure(self, batch: Batch, outputs: Nest) -> None:
        """Update `self.metrics`."""
        for metric in self.metrics.values():
            update_metric(metric, batch.targets, outputs, batch.weights, batch.weights)

    def updates(self) -> Sequence[Update]:
        """Return the updates of one step. All gradients are computed before any is applied."""
        return [Update(self.optimizer, self.model.trainable_variables)]

    def build(self, data: Data, batch: Batch, outputs: Nest) -> None:
        """Validate the data. Called once before `losses`, outside any graph, so use only the tensors' shapes."""

    def list_target_checks(self, labels: Nest, training: bool) -> list[ValueCheck]:
        """Return the conditions on a batch's targets. For a stream, they are traced into the compiled step."""
        return []

    def summarize(self, split: str, series: Series) -> None:
        """Write `tf.summary` data of your own, from the first batch of an evaluation.

        By default, this calls the model's `summarize` method, if it has one.
        """
        if hasattr(self.model, "summarize"):
            self.model.summarize(split, series)

    def get_config(self) -> dict[str, Any]:
        """Return the settings that a resumed run may not change, besides the model and the optimizers."""
        excluded = ("model", "optimizer", "metrics", "phases")
        return {name: value for name, value in get_init_arguments(self).items() if name not in excluded}
