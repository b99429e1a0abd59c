"""Compiles a step into a loop over a block, according to a plan."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from core.common.clock import RunClock
from core.common.settings import Plan
from core.compat.tensorflow_internals import Traced, skip_argument_checks
from core.data.batch import Batch, Nest
from core.data.blocks import Block, BlockReader
from core.execution.builder import BuiltTask
from core.execution.variables import VariableStore

MAX_STEPS_PER_CALL = 4096
FINAL_CHECK_FAILED = -1

type StepFunction = Callable[[Batch, tf.Tensor], tf.Tensor]
"""Takes a batch and a learning rate factor. Returns False to stop the loop."""
type Check = Callable[[], tf.Tensor]
type TraceContext = Callable[[keras.Model, Plan], AbstractContextManager[object]]


class StepCompiler:
    """Traces functions of a task inside `trace_context(model, plan)`, and caches the results for each phase."""

    def __init__(self, task: BuiltTask, variables: VariableStore, clock: RunClock, trace_context: TraceContext) -> None:
        self.built_task, self.variables, self._clock, self._trace_context = task, variables, clock, trace_context
        self._cache: dict[Hashable, Any] = {}
        self.xla_error: str | None = None
        """Why XLA could not compile a loop, which then runs as a plain graph."""

    def get_or_compile[T](self, key: Hashable, create: Callable[[], T]) -> T:
        if (key := (key, self.built_task.phase_index)) not in self._cache:
            with self._clock.measure("compile"):
                self._cache[key] = create()
        compiled: T = self._cache[key]
        return compiled

    def trace(self, function: Callable[..., Nest], specs: Iterable[Nest], plan: Plan, *, jit_compile: bool) -> Traced:
        with self._trace_context(self.built_task.task.model, plan):
            return self.built_task.forward.trace(function, specs, jit_compile=jit_compile)

    def compile_loop(
        self, key: Hashable, block: Block, plan: Plan, step: StepFunction, check: Check = lambda: True
    ) -> CompiledLoop:
        """Return the loop for `step`. `key` distinguishes the steps that may run on one reader in one phase."""

        def create_loop() -> CompiledLoop:
            loop = CompiledLoop(self, block.reader, plan, step, check)
            try:
                with self.variables.preserve_values():  # zero steps compile a loop, but not a separately compiled step
                    loop.run(block, int(plan == "xla_step"))
            except tf.errors.ResourceExhaustedError:
                loop.failed_warm_up = True  # the real call raises it again, when plugins can handle it
            except tf.errors.OpError as error:
                if not (loop.uses_xla and is_xla_compile_error(error)):
                    raise
                self.xla_error = error.message.strip().splitlines()[0]
                return self.compile_loop(key, block, "graph", step, check)
            return loop

        if not block.reader.is_regular and plan != "eager":
            plan = "graph"  # an irregular batch, such as an epoch's last, is too rare to repay an XLA compilation
        return self.get_or_compile((key, block.reader, plan), create_loop)


class CompiledLoop:
    """Runs `step` on consecutive batches until one returns False, and then evaluates `check`."""

    def __init__(
        self, compiler: StepCompiler, reader: BlockReader, plan: Plan, step: StepFunction, check: Check
    ) -> None:
        def run_step(tensors: list[tf.Tensor], offset: tf.Tensor, index: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
            return tf.convert_to_tensor(step(reader.read_batch(tensors, offset, index), tf.gather(factors, index)))

        def run_loop(tensors: list[tf.Tensor], bounds: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
            # With a `while` loop and the count in a tensor, XLA compiles once for all counts.
            step_count, is_valid = tf.while_loop(
                lambda index, is_valid: (index < bounds[1]) & is_valid,
                lambda index, _: (index + 1, body(tensors, bounds[0], index, factors)),
                (0, True),
                parallel_iterations=1,
            )
            return tf.where(is_valid, tf.where(check(), 0, FINAL_CHECK_FAILED), step_count)

        body = tf.function(run_step, jit_compile=True, autograph=False) if plan == "xla_step" else run_step
        self.plan, self.uses_xla, self.failed_warm_up = plan, plan.startswith("xla"), False
        self._factors = np.ones(MAX_STEPS_PER_CALL, "float32")
        self._function: Callable[..., tf.Tensor] = run_loop
        if plan != "eager":
            specs = reader.specs, tf.TensorSpec([2], tf.int32), tf.TensorSpec([MAX_STEPS_PER_CALL])
            self._function = skip_argument_checks(compiler.trace(run_loop, specs, plan, jit_compile=plan == "xla_loop"))

    def run(self, block: Block, step_count: int, lr_factors: ArrayLike = 1.0) -> int:
        """Return 0 on success, `FINAL_CHECK_FAILED`, or the 1-based index of the step that returned False."""
        self._factors[:step_count] = lr_factors
        return int(self._function(block.tensors, create_bounds(block, step_count), tf.constant(self._factors)))


def create_bounds(block: Block, value: int) -> tf.Tensor:
    """Pack the block's offset and a step count or index into one tensor, which is faster to pass than two."""
    return tf.constant(np.array([block.offset, value], "int32"))


def is_xla_compile_error(error: tf.errors.OpError) -> bool:
    """An error in the persistent cache does not count, because the cache must not affect the plan."""
    types = tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.InternalError
    return isinstance(error, types) and "persist" not in error.message.lower()
