"""Constructs the objects of a run, for `Trainer`. Validation comes first, then the restore, and only then any write."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from core.builtin import create_builtin_plugins
from core.common.clock import RunClock
from core.common.console import say
from core.common.errors import UsageError
from core.common.periods import NEVER
from core.common.settings import DEFAULT_BATCH_SIZE, Plan
from core.common.signals import SignalHandler
from core.data.batch import Split
from core.data.fingerprints import fingerprint_split
from core.data.iterators import EvaluationIterators, create_training_iterator
from core.data.training_iterator import TrainingIterator
from core.execution.builder import BuiltTask, build_task
from core.execution.compiler import StepCompiler
from core.execution.coupling import check_divisible, may_couple_examples
from core.execution.devices import configure_threads, describe_unusable_gpu
from core.execution.gradient_step import GradientStep
from core.execution.inference import InferenceRunner, choose_eval_batch_size
from core.execution.runner import StepRunner
from core.execution.train_step import TrainStep
from core.hooks.manager import PluginManager
from core.storage.checkpoint_format import Checkpoint, read_state
from core.storage.run_directory import RunDirectory, read_manifest, read_summary
from core.storage.weights import initialize_weights
from core.tasks.schedules import Horizon
from core.training.checkpointer import Checkpointer
from core.training.controller import Controller, describe_plugin
from core.training.definition import RunDefinition
from core.training.evaluation import EvaluationLoop
from core.training.lifecycle import run_plugins
from core.training.monitor import choose_monitor
from core.training.resume import check_identity, compute_identity
from core.training.run import Run
from core.training.scheduler import EventScheduler, RunDuration
from core.training.state import RunState
from core.training.synchronization import SHARED_DISK_ADVICE, broadcast_weights, check_workers_match


@contextmanager
def open_training(definition: RunDefinition, *, is_stepwise: bool) -> Iterator[Controller | None]:
    """Yield the controller with its plugins started, and afterwards load the best weights into the model.

    Unless `is_stepwise`, signals are deferred throughout, and a run that is already complete yields None.
    """
    task, data, cluster = definition.task, definition.data, definition.cluster
    with cluster.translate_errors(), ExitStack() as stack:
        directory = stack.enter_context(closing(RunDirectory(definition.run_dir, is_chief=cluster.is_chief)))
        if manifest := directory.manifest:  # a resumed run keeps both, because its rounding depends on them
            settings = replace(definition.settings, plan=manifest["plan"], threads=manifest["threads"])
            definition = replace(definition, settings=settings)

        # Build the step.
        settings, (plugins, thread_count) = definition.settings, _prepare_launch(definition)
        eval_iterators = stack.enter_context(closing(EvaluationIterators(data, settings)))
        create_iterator = partial(create_training_iterator, probes_pipeline=manifest.get("probes_pipeline", False))
        iterators = {
            name: stack.enter_context(closing(create_iterator(name, split, settings)))
            for name, split in data.training.items()
        }
        iterator = TrainingIterator(iterators, [phase.passes for phase in task.phases])
        build = partial(build_task, overrides_pinned=manifest.get("overrides_pinned_dtypes", False))
        step = GradientStep(built_task := stack.enter_context(build(task, data, settings)))
        state = _create_state(definition, built_task, eval_iterators, iterator.batch_size, iterator.epoch)
        provenance, duration = definition.collect_provenance(thread_count), RunDuration(settings, task.phases)

        # Compare the run with its directory, and restore it.
        identity = compute_identity(definition, state, provenance["data_fingerprint"], plugins)
        if manifest:
            check_identity(manifest, identity, directory.path)
        horizon = Horizon(**manifest["horizon"]) if manifest else duration.compute_horizon(iterator)
        lr_factors = definition.schedule.create_factors(horizon)
        checkpointer = Checkpointer(directory.path, step, iterator, cluster)
        if stored := checkpointer.restore(state) if manifest else {}:
            if stored["stopped_with"] != describe_plugin(plugins, state.stopped_by):
                state.stopped_by = None
            length = duration.compute_horizon(iterator).length or NEVER
            if cluster.is_chief and state.step + iterator.skipped_steps > length:
                say(f"The run is already past this duration, at step {state.step:,}, so it is not trained further.")
        _check_workers(definition, state, identity, iterator)

        if not is_stepwise and stored and duration.is_run_over(state) and _is_summarized(directory, state, provenance):
            yield None
        else:
            # Compile the step, which is the last check, and start the run.
            if not stored:
                _initialize_weights(definition, step)
            compiler = StepCompiler(built_task, step.variables, state.clock, plugins.enter_trace_contexts)
            runner = StepRunner(step, iterator, compiler, state, settings, cluster, lr_factors)
            inference = InferenceRunner(compiler, data, state, eval_iterators, runner.plan, step.apply_weight_averages)
            provenance["plan"] = runner.plan
            run = Run(definition, state, plugins, inference, provenance, checkpointer.list_complete, runner, duration)
            built_task.freezer.restore_flags()  # `core.load` returns the model as the user built it
            _write_run_directory(definition, directory, run, horizon=asdict(horizon), identity=identity)
            built_task.set_phase(state.phase_index)

            signals, scheduler = SignalHandler(), EventScheduler(settings, duration, state)
            evaluation = EvaluationLoop(run, state, inference, plugins, cluster, signals)
            deferral = nullcontext() if is_stepwise else signals.defer_signals()
            with deferral, run_plugins(run, state, plugins, stored.get("plugins", {})), closing(checkpointer.writer):
                for warning in filter(
                    None, dict.fromkeys([*eval_iterators.warnings, *(x.warning for x in iterators.values())])
                ):
                    run.say(warning)
                yield Controller(run, state, scheduler, runner, evaluation, checkpointer, plugins, cluster, signals)
        if state.status != "interrupted":
            built_task.load_weights((state.best or checkpointer.list_complete()[-1]).path, step.variables)
        cluster.all_gather(None)  # a worker that exits early looks to the others as if it had died


def score_checkpoint(definition: RunDefinition, checkpoint: Checkpoint) -> None:
    """Evaluate another run's checkpoint. If the data has only training splits, they are evaluated as test splits."""
    RunDirectory(definition.run_dir).close()  # rejects a directory whose files would be overwritten
    if read_manifest(definition.run_dir):
        raise UsageError(f"{definition.run_dir} holds a run. Write the scores to a new directory.")
    if definition.cluster.worker_count > 1:
        raise UsageError("Scoring runs in one process. Remove the cluster.")
    data, settings = copy.copy(definition.data), replace(definition.settings, freeze=[])
    if not data.val and not data.test:
        data.test = {"test" if name == "train" else name: split for name, split in data.training.items()}
    data.training, definition = {}, replace(definition, data=data, settings=settings)
    (plugins, thread_count), batch_size = _prepare_launch(definition), settings.batch_size or DEFAULT_BATCH_SIZE
    with (
        closing(EvaluationIterators(data, settings)) as eval_iterators,
        build_task(definition.task, data, settings) as built_task,
    ):
        variables, state = (
            built_task.initialize_variables(),
            _create_state(definition, built_task, eval_iterators, batch_size),
        )
        built_task.load_weights(checkpoint.path, variables)
        stored = read_state(checkpoint.path)
        built_task.set_phase(min(stored["phase"], built_task.phase_count - 1))
        state.step, state.epoch, state.phase_index = checkpoint.step, stored["epoch"], built_task.phase_index
        compiler = StepCompiler(built_task, variables, state.clock, plugins.enter_trace_contexts)
        plan: Plan = "xla_loop" if settings.plan == "auto" else settings.plan
        inference = InferenceRunner(compiler, data, state, eval_iterators, plan)
        provenance = definition.collect_provenance(thread_count)
        provenance |= {"plan": "eager" if plan == "eager" else "graph", "checkpoint": str(checkpoint.path)}
        run = Run(definition, state, plugins, inference, provenance, lambda: [checkpoint])
        with (signals := SignalHandler()).defer_signals(), run_plugins(run, state, plugins, {}):
            evaluation = EvaluationLoop(run, state, inference, plugins, definition.cluster, signals)
            state.status = "finished" if evaluation.evaluate_final_weights() else "interrupted"
    signals.raise_pending()


def _prepare_launch(definition: RunDefinition) -> tuple[PluginManager, int]:
    """Configure TensorFlow and the data. Return the plugin manager and the thread count."""
    settings, cluster = definition.settings, definition.cluster
    thread_count = configure_threads(settings.threads)
    if cluster.is_chief and (warning := describe_unusable_gpu()):
        say(warning)
    definition.data.set_model_inputs(getattr(definition.task.model, "inputs", None) or [])
    first_plugins, last_plugins = create_builtin_plugins(quiet=settings.quiet)
    plugins = PluginManager([*first_plugins, *definition.plugins, *last_plugins])
    if cluster.worker_count > 1 and (handlers := plugins.list_implementers("on_failure")):
        raise UsageError(
            f'The plugin "{handlers[0].name}" retries failed steps, but a failure on one worker closes the connection '
            "to the others. Remove it. To save memory, set trainer.microbatches."
        )
    if cluster.worker_count > 1 and settings.plan == "eager":
        raise UsageError("trainer.plan=eager is for debugging in one process. Remove either it or the cluster.")
    return plugins, thread_count


def _create_state(
    definition: RunDefinition, task: BuiltTask, eval_iterators: EvaluationIterators, batch_size: int, epoch: float = 0.0
) -> RunState:
    settings, cluster = definition.settings, definition.cluster
    device_size = math.ceil(batch_size / settings.microbatches / cluster.replica_count)
    eval_batch_size = choose_eval_batch_size(device_size, task.analysis.example_bytes)
    if may_couple_examples(task):
        if device_size < batch_size:
            check_divisible(task, definition.data, device_size)
        else:
            eval_iterators.fix_batch_size(eval_batch_size := batch_size)
    state = RunState(
        clock=RunClock(definition.read_time, is_shared=cluster.worker_count > 1),
        monitor=choose_monitor(definition, task.forward.metrics.list_modes()),
        epoch=epoch,
        batch_size=batch_size,
        microbatch_size=device_size if settings.microbatches > 1 else None,
        eval_batch_size=settings.eval_batch_size or eval_batch_size,
    )
    state.start_phase(0)
    return state


def _is_summarized(directory: RunDirectory, state: RunState, provenance: dict[str, Any]) -> bool:
    """Return whether an earlier launch has evaluated the test splits and finished at this step."""
    summary = read_summary(directory.path)
    has_ended = summary.get("status") in ("finished", "stopped") and summary["step"] == state.step
    return has_ended and summary.get("data_fingerprint") == provenance["data_fingerprint"]


def _check_workers(definition: RunDefinition, state: RunState, identity: object, iterator: TrainingIterator) -> None:
    if (cluster := definition.cluster).worker_count > 1:
        check_workers_match(cluster, "the step that they restored", state.step, SHARED_DISK_ADVICE)
        check_workers_match(cluster, "their config, model or data", identity, "Give all the same command and code.")
        first_block = fingerprint_split(Split(iterator.peek_block(1).tensors[0].numpy()))
        check_workers_match(cluster, "the order of their data", first_block, "Give the pipeline's shuffles a seed.")


def _initialize_weights(definition: RunDefinition, step: TrainStep) -> None:
    if init_from := definition.settings.init_from:
        initialize_weights(definition.task.model, init_from)
    if has_workers := definition.cluster.worker_count > 1:
        broadcast_weights(definition.cluster, definition.task.model)
    if init_from or has_workers:
        step.reset_optimizers()


def _write_run_directory(definition: RunDefinition, directory: RunDirectory, run: Run, **entries: Any) -> None:
    if run.is_chief:
        if not directory.manifest:
            origin = asdict(definition.origin) | {"config": definition.origin.config is not None}
            data = {"classes": run.data.classes, "regression": run.data.regression, "fitted": run.data.fitted}
            directory.create_run(run.provenance | origin | {"data": data} | entries)
        directory.write_config_and_model(run.config, run.model)
    definition.cluster.all_gather(None)  # wait until the chief has written the directory
    has_manifest = (run.dir / "run.json").exists()
    check_workers_match(definition.cluster, f"what they see in {run.dir}", has_manifest, SHARED_DISK_ADVICE)
