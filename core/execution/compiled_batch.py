"""An inference pass over one batch that returns the outputs."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import tensorflow as tf

from core.common.settings import Plan
from core.compat.tensorflow_internals import skip_argument_checks
from core.data.batch import Batch, Nest
from core.data.blocks import Block
from core.execution.analysis import GraphAnalysis
from core.execution.compiler import StepCompiler, create_bounds, is_xla_compile_error
from core.execution.forward_pass import check_batch_valid
from core.execution.validation import StreamValidator
from core.execution.variables import VariableStore


class CompiledBatch:
    """Falls back from XLA to a plain graph for a batch whose errors XLA may have hidden.

    With `with_losses`, the batch's losses and metrics are added to the accumulators.
    """

    def __init__(self, compiler: StepCompiler, block: Block, plan: Plan, with_losses: bool) -> None:
        forward, reader = compiler.built_task.forward, block.reader
        self._validator = StreamValidator(forward.task, block, training=False)

        def run_batch(tensors: list[tf.Tensor], bounds: tf.Tensor, *, validate: bool = False) -> Nest:
            batch = reader.read_batch(tensors, bounds[0], bounds[1])
            outputs = forward.compute_outputs(batch, reader.split, training=False)
            terms = forward.compute_losses(batch, outputs, reader.split, training=False) if with_losses else {}
            has_valid_data = tf.convert_to_tensor(self._validator.check_batch(batch) if with_losses else True)
            return batch, outputs, has_valid_data & check_batch_valid(terms) if validate else has_valid_data

        self._fallback: Callable[..., Nest] = run_batch
        self._xla_function: Callable[..., Nest] | None = None
        if plan == "eager":
            return
        specs = reader.specs, tf.TensorSpec([2], tf.int32)
        traced = compiler.trace(run_batch, specs, plan, jit_compile=False)
        self._fallback = skip_argument_checks(traced)
        # Inference may use ops that training does not, so it is analyzed separately.
        if plan != "graph" and (analysis := GraphAnalysis([traced])).choose_plan(has_static_shapes=True) != "graph":
            self._mutated = VariableStore({"": (x for x in analysis.variables if id(x) in analysis.mutated_ids)})
            traced = compiler.trace(partial(run_batch, validate=True), specs, plan, jit_compile=True)
            self._xla_function = skip_argument_checks(traced)
            with self._mutated.preserve_values(), suppress(tf.errors.ResourceExhaustedError):  # the real call raises it
                self._run_xla(block.tensors, create_bounds(block, 0))

    def run(self, block: Block, index: int = 0) -> tuple[Batch, Nest]:
        arguments = block.tensors, create_bounds(block, index)
        batch, outputs, is_valid = self._run_xla(*arguments) or self._fallback(*arguments)
        if not is_valid:
            self._validator.raise_if_invalid(block, [index])
        return Batch(*batch), outputs

    def _run_xla(self, tensors: list[tf.Tensor], bounds: tf.Tensor) -> Nest:
        """Return None, with no variable changed, if XLA cannot compile the pass or the batch is invalid."""
        if self._xla_function is None:
            return None
        snapshot, is_valid = self._mutated.take_snapshot(), False
        try:
            *_, is_valid = result = self._xla_function(tensors, bounds)
        except tf.errors.OpError as error:
            if not is_xla_compile_error(error):
                raise
            self._xla_function = None
        finally:
            if not is_valid:
                self._mutated.assign(snapshot)
        return result if is_valid else None
