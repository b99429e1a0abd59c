"""Calls a task's methods on one batch. Training, evaluation and prediction all go through this class."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import keras
import tensorflow as tf

from core.common.errors import UsageError
from core.compat.tensorflow_internals import Traced
from core.data.batch import Batch, Nest
from core.execution.analysis import create_lookup_checks
from core.execution.metrics import LossTerm, MetricAccumulators
from core.execution.rng import redirect_random_ops
from core.tasks.task import Loss, Task

LOSS_SCOPE, LOSS_SUM_SCOPE = "losses", "loss_sums"
_GENERATOR_SEED = 2**31 - 19  # generators with equal seeds stay equal, so this must differ from the user's seeds


class ForwardPass:
    def __init__(self, task: Task) -> None:
        self.task, self.metrics = task, MetricAccumulators(task)
        self.seed_generator = keras.random.SeedGenerator(_GENERATOR_SEED)

    def compute_outputs(self, batch: Batch, split: str, *, training: bool) -> Nest:
        with self.select_split(split):
            return self.task.outputs(batch, training)

    def get_losses(self, batch: Batch, outputs: Nest, split: str, *, training: bool) -> Mapping[str, Loss]:
        with self.select_split(split), tf.name_scope(LOSS_SCOPE):
            losses = self.task.losses(batch, outputs, training)
        losses = {"loss": losses} if isinstance(losses, Loss) else losses
        if not isinstance(losses, Mapping) or not all(isinstance(loss, Loss) for loss in losses.values()):
            raise UsageError(f"{type(self.task).__name__}.losses must return a core.Loss, or a dict of them.")
        return losses

    def compute_losses(self, batch: Batch, outputs: Nest, split: str, *, training: bool) -> dict[str, LossTerm]:
        """Return the batch's loss terms, and add them and its metrics to the accumulators."""
        losses = self.get_losses(batch, outputs, split, training=training)
        with self.select_split(split), tf.name_scope("metrics"):
            self.task.measure(batch, outputs)
        with tf.name_scope(LOSS_SUM_SCOPE):
            return self.metrics.add_losses(losses, batch.get_size())

    def run(self, batch: Batch, split: str, *, training: bool) -> tuple[Nest, dict[str, LossTerm]]:
        outputs = self.compute_outputs(batch, split, training=training)
        return outputs, self.compute_losses(batch, outputs, split, training=training)

    def trace(self, function: Callable[..., Nest], specs: Iterable[Nest], *, jit_compile: bool = False) -> Traced:
        """Trace a function that runs the task. AutoGraph is off, because it takes longer than the tracing."""
        with self.annotate_errors(), self.use_run_generator():
            return tf.function(function, jit_compile=jit_compile, autograph=False).get_concrete_function(*specs)

    def trace_batch(self, function: Callable[[Batch], Nest], spec: Batch) -> Traced:
        return self.trace(lambda *tensors: function(spec.replace_tensors(tensors)), spec.list_tensors())

    def use_run_generator(self) -> AbstractContextManager[None]:
        return redirect_random_ops(self.seed_generator)

    @contextmanager
    def select_split(self, split: str) -> Iterator[None]:
        previous, self.task.split = self.task.split, split
        try:
            yield
        finally:
            self.task.split = previous

    @contextmanager
    def annotate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, UsageError):
                error.add_note(f'Raised by the model "{self.task.model.name}" or its task, {type(self.task).__name__}.')
            raise


def check_batch_valid(terms: Mapping[str, LossTerm]) -> tf.Tensor:
    """Return whether every loss term is finite and every embedding id is in range."""
    checks = [*(tf.math.is_finite(term.total) for term in terms.values()), *create_lookup_checks()]
    return tf.reduce_all(tf.stack(checks or [True]))
