"""Runs forward passes in inference mode, with or without losses."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

from core.common.errors import CompiledCallError, Failure, UsageError
from core.common.settings import Plan
from core.data.batch import Batch, Split
from core.data.blocks import BatchIterator, Block
from core.data.iterators import EvaluationIterators
from core.data.splits import Data
from core.execution import coupling
from core.execution.compiled_batch import CompiledBatch
from core.execution.compiler import StepCompiler
from core.execution.series import to_series
from core.execution.throughput import Throughput
from core.execution.train_step import StepState
from core.execution.validation import StreamValidator, check_embedding_ids
from core.storage.checkpoint_format import read_state
from core.tasks.series import Series

_MAX_TENSOR_BYTES = 4 << 20
_MAX_BATCH_SIZE = 1024
_SEQUENCE_OPS = {"While", "StatelessWhile", "BatchMatMulV2", "Einsum"}
_INVALID_INDEX_PATTERN = re.compile(r"indices\S* = (-?\d+) is not in \[0, (\d+)\)")


def choose_eval_batch_size(train_microbatch_size: int, example_bytes: int) -> int:
    """Return a power of two whose tensors fit a CPU's cache, but at least what training already processes at once."""
    max_examples = _MAX_TENSOR_BYTES // example_bytes if example_bytes else 0
    return max(train_microbatch_size, min(_MAX_BATCH_SIZE, 1 << max(0, max_examples.bit_length() - 1)))


class InferenceRunner:
    """Call the methods that process blocks inside `enter_inference`, so that they cannot affect training.

    `plan` is that of training, which decides whether XLA may be used.
    """

    def __init__(
        self,
        compiler: StepCompiler,
        data: Data,
        state: StepState,
        iterators: EvaluationIterators,
        plan: Plan,
        apply_weight_averages: Callable[[], object] = lambda: None,
    ) -> None:
        self._compiler, self._task, self._data, self._state = compiler, compiler.built_task, data, state
        self._plan, self._apply_weight_averages = plan, apply_weight_averages
        self.forward, self.variables = self._task.forward, compiler.variables
        self._throughputs: dict[str, Throughput] = defaultdict(lambda: Throughput(state.clock, "evaluate"))

        self._iterators = iterators
        for split in [*data.val, *data.test]:
            iterators.get_iterator(split, state.eval_batch_size)  # rejects an invalid split before training starts
            if isinstance(arrays := data.splits[split], Split):
                check_embedding_ids(self._task, split, arrays)

    @contextmanager
    def enter_inference(self, checkpoint_path: Path | None = None) -> Iterator[None]:
        """Reset the metrics, and use a checkpoint's weights and phase, or else the averaged weights. Then roll back."""
        task, phase_index = self._task, self._task.phase_index
        with self.variables.preserve_values():
            if checkpoint_path is None:
                self._apply_weight_averages()
            else:
                task.load_weights(checkpoint_path, self.variables)
                task.set_phase(min(read_state(checkpoint_path)["phase"], task.phase_count - 1))
            self.forward.metrics.reset()
            try:
                yield
            finally:
                self.forward.metrics.reset()  # evaluation-only loss terms are not in the snapshot
                if task.phase_index != phase_index:
                    task.set_phase(phase_index)

    def open_split(self, split: str) -> BatchIterator:
        """Return the split's iterator, at its first example."""
        iterator = self._iterators.get_iterator(split, self._state.eval_batch_size)
        iterator.seek(0)
        return iterator

    def check_divisible(self, microbatch_size: int) -> None:
        coupling.check_divisible(self._task, self._data, microbatch_size)

    def get_max_steps(self, split: str) -> int:
        return self._throughputs[split].max_steps

    def evaluate_block(self, block: Block) -> None:
        """Add the losses and metrics of all the block's batches to the accumulators."""
        with self._throughputs[block.reader.split].measure(block.step_count):
            self._run_guarded(block, self.compile_evaluation(block))

    def compile_evaluation(self, block: Block) -> Callable[[], object]:
        if (plan := self._choose_plan(block)) == "xla_step":  # the code that `compute_series` runs, for equal rounding
            compiled = self._compile_batch(block, with_losses=True)
            return lambda: all(compiled.run(block, index) for index in range(block.step_count))

        validator = StreamValidator(self._task.task, block, training=False)

        def evaluate_batch(batch: Batch, lr_factor: tf.Tensor) -> tf.Tensor | bool:
            self.forward.run(batch, block.reader.split, training=False)
            return validator.check_batch(batch)

        def run_loop() -> None:
            if result := loop.run(block, block.step_count):
                validator.raise_if_invalid(block, [result - 1])

        loop = self._compiler.compile_loop("evaluate", block, plan, evaluate_batch)
        return run_loop

    def compute_series(self, block: Block, first_row: int = 0, *, with_losses: bool) -> Series:
        """Return the series of the block's first batch. With `with_losses`, also add the batch to the accumulators."""
        compiled = self._compile_batch(block, with_losses=with_losses)
        batch, outputs = self._run_guarded(block, partial(compiled.run, block))
        rows = first_row + np.arange(batch.get_size()) if block.rows is None else block.rows
        return to_series(self._task.task, self._data.splits[block.reader.split], rows, batch, outputs)

    def _compile_batch(self, block: Block, *, with_losses: bool) -> CompiledBatch:
        create = partial(CompiledBatch, self._compiler, block, self._choose_plan(block), with_losses)
        return self._compiler.get_or_compile(("batch", block.reader, with_losses), create)

    def _choose_plan(self, block: Block) -> Plan:
        """On large batches, XLA repays its compile time only for sequence models, whose many small ops it fuses."""
        if self._plan in ("eager", "graph"):
            return self._plan
        return "xla_step" if block.reader.is_regular and _SEQUENCE_OPS & self._task.analysis.op_types else "graph"

    def _run_guarded[T](self, block: Block, call: Callable[[], T]) -> T:
        try:
            return call()
        except tf.errors.OpError as error:
            if isinstance(error, tf.errors.InvalidArgumentError):
                StreamValidator(self._task.task, block, training=False).raise_if_invalid(block, range(block.step_count))
                if match := _INVALID_INDEX_PATTERN.search(error.message):
                    raise UsageError(
                        f"The {block.reader.split} split has the embedding id or index {match[1]}. "
                        f"The model takes 0 to {int(match[2]) - 1}."
                    ) from error
            raise CompiledCallError(Failure(error, "evaluate", block.batch_size)) from None
