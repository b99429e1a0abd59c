"""Runs a `TrainStep` over the training data, many steps per compiled call."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from core.common.errors import CompiledCallError, Failure, RunError, UsageError
from core.common.settings import Plan, Settings
from core.compat.keras_internals import replace_backing_variable
from core.compat.tensorflow_internals import leak_variable
from core.data.batch import Batch
from core.data.blocks import Block
from core.data.training_iterator import TrainingIterator
from core.distributed.single import Cluster
from core.execution.compiler import FINAL_CHECK_FAILED, CompiledLoop, StepCompiler
from core.execution.throughput import Throughput
from core.execution.train_step import StepState, TrainStep
from core.execution.validation import StreamValidator
from core.execution.variables import to_tf_variable
from core.storage.layer_paths import named_weights
from core.tasks.schedules import FactorFunction

_SINGLE_DEVICE = Cluster()


class StepRunner:
    """Chooses the plan and compiles the first step when it is constructed.

    Raises:
        UsageError: If `settings.plan` asks for XLA, and XLA cannot compile the step.
    """

    def __init__(
        self,
        train_step: TrainStep,
        iterator: TrainingIterator,
        compiler: StepCompiler,
        state: StepState,
        settings: Settings,
        cluster: Cluster,
        compute_lr_factors: FactorFunction,
    ) -> None:
        self._step, self._iterator, self._compiler, self._state = train_step, iterator, compiler, state
        self._task, self._seed, self._cluster = train_step.built_task, settings.seed, cluster
        self._compute_lr_factors = compute_lr_factors
        self._throughputs: dict[Hashable, Throughput] = defaultdict(lambda: Throughput(state.clock, "train"))
        # A non-trainable weight that is infinite from the start, such as an attention mask, is not checked.
        self._checked_weights = {
            name: to_tf_variable(weight)
            for name, weight in named_weights(self._task.task.model).items()
            if "float" in weight.dtype and (weight.trainable or np.isfinite(weight.numpy()).all())
        }
        self._update_epoch()

        block = self.peek_block()
        automatic_plan = self._task.analysis.choose_plan(has_static_shapes=block.reader.is_regular)
        self.plan: Plan = automatic_plan if settings.plan == "auto" else settings.plan
        if cluster.replica_count > 1 and self.plan != "eager":
            self.plan = "graph"  # XLA cannot compile a step that spans devices
        self._compile_loop(block, cluster)
        if compiler.xla_error and not state.step:
            if settings.plan != "auto":
                raise UsageError(f"XLA cannot compile this model, so use trainer.plan=auto.\n{compiler.xla_error}")
            self.plan = "graph"

    @property
    def throughput(self) -> Throughput:
        """The throughput of the current phase and split."""
        return self._throughputs[self._task.phase_index, self._iterator.split]

    def peek_block(self) -> Block:
        """Return the next training batch without consuming it."""
        return self._iterator.peek_block(1)

    def start_phase(self, phase_index: int) -> None:
        self._task.set_phase(phase_index)
        self._iterator.set_phase(phase_index)
        self._step.reset_optimizers()
        self._update_epoch()

    def run_steps(self, max_steps: int, *, can_retry: bool) -> None:
        """Run 1 to `max_steps` steps in one call, and advance the state.

        Raises:
            CompiledCallError: If an op fails. With `can_retry`, the call has been rolled back.
            RunError: If the loss or a weight is not finite.
            UsageError: If a stream yields an invalid label or sample weight.
        """
        state, throughput, block = self._state, self.throughput, self._iterator.peek_block(max_steps)
        loop = self._compile_loop(block, self._cluster)
        can_retry = can_retry or loop.failed_warm_up
        if loop.plan == "eager" or (loop.plan == "xla_step" and can_retry):  # a snapshot protects only one XLA step
            block = self.peek_block()
        if loop.plan == "eager":  # without a trace, there is no other way to seed tf.random
            tf.random.set_seed(hash((self._seed, state.step)) % 2**31)
        with throughput.measure(block.step_count):
            self._check_result(self._run_loop(loop, block, can_retry=can_retry), block)
            state.examples += self._iterator.advance(block.step_count)
            state.step += block.step_count
        state.steps_per_second = throughput.steps_per_second
        self._update_epoch()

    @contextmanager
    def rehearse_step(self) -> Iterator[Callable[[], object]]:
        """Yield a function that runs the next step without the other workers. Its effects are rolled back."""
        block = self.peek_block()
        loop = self._compile_loop(block, self._cluster if self._cluster.worker_count == 1 else _SINGLE_DEVICE)
        with self._step.variables.preserve_values():
            yield lambda: loop.run(block, 1)

    def trace_step(self, spec: Batch) -> tf.Graph:
        split = self._iterator.split
        return self._task.forward.trace_batch(lambda x: self._step.run(x, split, 1.0, None, _SINGLE_DEVICE), spec).graph

    def _update_epoch(self) -> None:
        self._state.epoch, self._state.steps_per_epoch = self._iterator.epoch, self._iterator.get_steps_per_epoch()

    def _compile_loop(self, block: Block, cluster: Cluster) -> CompiledLoop:
        split, microbatch_size = block.reader.split, self._state.microbatch_size
        validator = self._create_validator(block)

        def run_step(batch: Batch, lr_factor: tf.Tensor) -> tf.Tensor:
            is_valid = self._step.run(batch, split, lr_factor, microbatch_size, cluster)
            return is_valid if (has_valid_data := validator.check_batch(batch)) is True else is_valid & has_valid_data

        return self._compiler.compile_loop(
            ("train", microbatch_size, cluster),
            block,
            self.plan,
            step=run_step,
            check=lambda: tf.reduce_all(list(self._check_weights_finite().values())),  # once per call, for speed
        )

    def _create_validator(self, block: Block) -> StreamValidator:
        return StreamValidator(self._task.task, block, training=True)

    def _run_loop(self, loop: CompiledLoop, block: Block, *, can_retry: bool) -> int:
        steps = np.arange(block.step_count) + (self._state.step + self._iterator.skipped_steps)
        lr_factors = self._compute_lr_factors(steps) * self._state.lr_scale
        snapshot = self._step.variables.take_snapshot() if can_retry else {}
        try:
            return loop.run(block, block.step_count, lr_factors)
        except tf.errors.OpError as error:
            self._step.variables.assign(snapshot)
            if loop.uses_xla and not can_retry:
                self._discard_variables()
            if isinstance(error, tf.errors.InvalidArgumentError):  # outside XLA, the loss rejects some labels itself
                self._create_validator(block).raise_if_invalid(block, range(block.step_count))
            shard_size = math.ceil(block.batch_size / self._cluster.replica_count)
            microbatch_size = min(shard_size, self._state.microbatch_size or shard_size)
            raise CompiledCallError(Failure(error, "train", microbatch_size)) from None

    def _discard_variables(self) -> None:
        """After a failure in XLA without a snapshot, variables point at freed memory. Replace them with NaN."""
        for variable in self._step.variables.values():
            leak_variable(variable)
        for owner in [self._task.task.model, *self._task.task.metrics.values(), *self._step.list_optimizers()]:
            for variable in owner.variables:
                fill_value = tf.constant(math.nan if "float" in variable.dtype else 0, variable.dtype)
                replace_backing_variable(variable, tf.Variable(tf.fill(variable.shape, fill_value)))

    def _check_weights_finite(self) -> dict[str, tf.Tensor]:
        return {name: tf.reduce_all(tf.math.is_finite(weight)) for name, weight in self._checked_weights.items()}

    def _check_result(self, result: int, block: Block) -> None:
        step = self._state.step
        if result == FINAL_CHECK_FAILED:
            names = ", ".join([name for name, is_finite in self._check_weights_finite().items() if not is_finite][:5])
            last_finite = f" They were finite at step {step}." if block.step_count > 1 else ""
            raise RunError(f"Weights are NaN or infinite at step {step + block.step_count}: {names}.{last_finite}")
        if result:
            self._create_validator(block).raise_if_invalid(block, [result - 1])
            raise RunError(
                f"The loss is NaN or infinite at step {step + result}.\n"
                "Lower the learning rate, or look for missing values, or labels or ids out of range."
            )
