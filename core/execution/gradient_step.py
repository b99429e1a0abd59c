"""The default `TrainStep`: differentiates the task's losses, and applies its updates."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import keras
import tensorflow as tf

from core.common.errors import UsageError, unknown
from core.compat.keras_internals import is_seed_state, list_optimized_variables
from core.data.batch import Batch
from core.distributed.single import Cluster, MutatedVariables
from core.execution.builder import BuiltTask
from core.execution.forward_pass import check_batch_valid
from core.execution.metrics import LossTerm
from core.execution.optimizers import (
    apply_gradients,
    build_updates,
    list_inner_optimizers,
    scale_learning_rate,
)
from core.execution.update_state import reset_optimizer
from core.execution.variables import to_tf_variable
from core.tasks.task import Update

type Gradients = list[tf.Tensor | None]
type Terms = Mapping[str, LossTerm]


class GradientSums(NamedTuple):
    """Sums over microbatches and replicas. They are divided once, when the total weights are known."""

    gradients: list[dict[str, dict[int, tf.Tensor]]]
    """By update, loss term and variable index: the gradient of the term's weighted total."""
    weights: dict[str, tf.Tensor]
    invalid_count: tf.Tensor


class GradientStep:
    def __init__(self, built_task: BuiltTask) -> None:
        self.built_task, self._forward = built_task, built_task.forward
        self._phase_updates = []
        for phase_index in range(built_task.phase_count):
            built_task.set_phase(phase_index)
            self._phase_updates.append(build_updates(built_task.task))
        built_task.set_phase(0)
        self.variables = built_task.initialize_variables([x for each in self._phase_updates for x in each])

        accumulators = self._forward.metrics.list_variables()
        mutated_ids = built_task.analysis.mutated_ids - set(map(id, accumulators))
        statistics = [x for x in self.variables.values() if id(x) in mutated_ids and x.dtype.is_floating]
        # An optimizer's generators must stay equal on all workers.
        seeds = [x for key, x in self.variables.items() if is_seed_state(x) and not key.startswith("update/")]
        self._mutated = MutatedVariables(seeds, accumulators, statistics)

    @property
    def updates(self) -> list[Update]:
        return self._phase_updates[self.built_task.phase_index]

    def list_optimizers(self) -> list[keras.Optimizer]:
        return [update.optimizer for update in self.updates]

    def run(
        self, batch: Batch, split: str, lr_factor: tf.Tensor, microbatch_size: int | None, cluster: Cluster
    ) -> tf.Tensor:
        if cluster.replica_count == 1 and _is_within_limit(batch, microbatch_size):
            gradients, is_valid = self._compute_gradients(batch, split)
        else:
            accumulate = partial(self._accumulate_microbatches, split=split, size=microbatch_size)
            sums = cluster.sum_over_replicas(accumulate, batch, self._mutated)
            gradients, is_valid = self._average_gradients(sums), sums.invalid_count == 0
        for update, update_gradients in zip(self.updates, gradients, strict=True):
            if all(gradient is None for gradient in update_gradients):
                raise UsageError("The loss does not depend on any of the variables that it should train.")
            with scale_learning_rate(update.optimizer, lr_factor) as learning_rate:
                if update is self.updates[0]:
                    self._forward.metrics.learning_rate.assign(learning_rate)
                apply_gradients(update, update_gradients)
        return is_valid

    def reset_optimizers(self) -> None:
        for update in self.updates:
            reset_optimizer(update)

    def apply_weight_averages(self) -> bool:
        averaging = [optimizer for optimizer in list_inner_optimizers(self.list_optimizers()) if optimizer.use_ema]
        for optimizer in averaging:
            if int(optimizer.iterations.numpy()):
                optimizer.finalize_variable_values(list_optimized_variables(optimizer))
        return bool(averaging)

    def _compute_gradients(self, batch: Batch, split: str) -> tuple[list[Gradients], tf.Tensor]:
        with tf.GradientTape(persistent=len(self.updates) > 1) as tape:
            _, terms = self._forward.run(batch, split, training=True)
            objectives = [self._compute_objective(x, terms, _select_terms(x, terms)) for x in self.updates]
        is_valid = check_batch_valid(terms)
        return [_differentiate(tape, *pair) for pair in zip(objectives, self.updates, strict=True)], is_valid

    def _accumulate_microbatches(self, batch: Batch, split: str, size: tf.Tensor) -> GradientSums:
        if _is_within_limit(batch, size):
            return self._compute_sums(batch, split)

        def add_microbatch(start: tf.Tensor, sums: GradientSums) -> tuple[tf.Tensor, GradientSums]:
            microbatch = batch.gather_rows(start, size)
            return start + size, tf.nest.map_structure(tf.add, sums, self._compute_sums(microbatch, split))

        first_size = (batch.get_size() - 1) % size + 1  # the partial microbatch is first, so the loop has one shape
        initial = first_size, self._compute_sums(batch.gather_rows(0, first_size), split)
        _, sums = tf.while_loop(lambda row, _: row < batch.get_size(), add_microbatch, initial, parallel_iterations=1)
        return GradientSums(*sums)

    def _compute_sums(self, batch: Batch, split: str) -> GradientSums:
        with tf.GradientTape(persistent=True) as tape:
            _, terms = self._forward.run(batch, split, training=True)
            objectives = [
                {name: self._compute_objective(update, terms, [name]) for name in _select_terms(update, terms)}
                for update in self.updates
            ]
        is_valid = check_batch_valid(terms)

        def weight_gradients(update: Update, name: str, objective: tf.Tensor) -> dict[int, tf.Tensor]:
            gradients = enumerate(_differentiate(tape, objective, update))
            return {i: x * tf.cast(terms[name].weight, x.dtype) for i, x in gradients if x is not None}

        gradients = [
            {name: weight_gradients(update, name, objective) for name, objective in by_term.items()}
            for update, by_term in zip(self.updates, objectives, strict=True)
        ]
        weights = {name: term.weight for name, term in terms.items()}
        return GradientSums(gradients, weights, tf.cast(~is_valid, tf.float32))

    def _average_gradients(self, sums: GradientSums) -> list[Gradients]:
        def average_gradient(by_term: dict[str, dict[int, tf.Tensor]], index: int) -> tf.Tensor | None:
            totals = {name: gradients[index] for name, gradients in by_term.items() if index in gradients}
            means = [tf.math.divide_no_nan(x, tf.cast(sums.weights[name], x.dtype)) for name, x in totals.items()]
            return tf.add_n(means) if means else None

        pairs = zip(self.updates, sums.gradients, strict=True)
        return [[average_gradient(by_term, i) for i in range(len(update.variables))] for update, by_term in pairs]

    def _compute_objective(self, update: Update, terms: Terms, names: Sequence[str]) -> tf.Tensor:
        scales = self._forward.metrics.loss_scales
        return update.optimizer.scale_loss(tf.add_n([scales[name] * terms[name].compute_mean() for name in names]))


def _select_terms(update: Update, terms: Terms) -> Sequence[str]:
    for name in update.losses or ():
        if name not in terms:
            raise unknown(f'An update minimizes "{name}", which is not among the losses.', name, terms)
    return update.losses or list(terms)


def _differentiate(tape: tf.GradientTape, objective: tf.Tensor, update: Update) -> Gradients:
    """Return dense gradients. Keras squares and clips a sparse one row by row, which is wrong if rows repeat."""
    gradients = tape.gradient(objective, [to_tf_variable(variable) for variable in update.variables])
    return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]


def _is_within_limit(batch: Batch, microbatch_size: int | None) -> bool:
    return microbatch_size is None or (isinstance(size := batch.get_size(), int) and size <= microbatch_size)
