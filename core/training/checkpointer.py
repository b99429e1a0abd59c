"""Saves and restores a run."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from core.common.console import say
from core.common.errors import UsageError
from core.data.training_iterator import TrainingIterator
from core.distributed.single import Cluster
from core.execution.train_step import TrainStep
from core.storage import checkpoint_format
from core.storage.assignment import refresh_cached_weights
from core.storage.atomic import tidy
from core.storage.checkpoint_format import Arrays, Checkpoint, CorruptCheckpointError, describe_checkpoint
from core.storage.checkpoint_writer import CheckpointWriter
from core.storage.layer_paths import collect_layer_names, named_weights
from core.storage.layer_state import named_plain_variables, set_layer_states
from core.storage.weight_source import LAYER_STATE_PREFIX, decode_layer_states, encode_layer_states
from core.training.state import RunState


class Checkpointer:
    """Owns the checkpoint index, the background writer and the dirty flag."""

    def __init__(self, run_dir: Path, train_step: TrainStep, iterator: TrainingIterator, cluster: Cluster) -> None:
        self._run_dir, self._step, self._iterator = run_dir, train_step, iterator
        self._model, self._cluster = train_step.built_task.task.model, cluster
        self.writer = CheckpointWriter(is_chief=cluster.is_chief)
        self._index: list[Checkpoint] = []
        self.is_dirty = True
        """Whether the run has changed since its newest checkpoint."""

    def list_complete(self) -> list[Checkpoint]:
        """Return the complete checkpoints that have not been deleted, oldest first."""
        self._index = [checkpoint for checkpoint in self._index if checkpoint.path.exists()]
        return list(self._index)

    def describe_step(self, state: RunState) -> Checkpoint:
        """Return the checkpoint that the current step has, or would have."""
        path = self._run_dir / "checkpoints" / f"step-{state.step:08}"
        return describe_checkpoint(path, state.to_dict())

    def save(self, state: RunState, plugin_entries: Mapping[str, object]) -> None:
        """Take a snapshot, and write it in the background. `plugin_entries` are added to `state.json`."""
        stored = state.to_dict() | self._model_entries | dict(plugin_entries)
        tensors = self._take_snapshot() if self._cluster.is_chief else {}
        self.writer.submit(self.describe_step(state), json.loads(json.dumps(stored)), tensors)
        self.is_dirty = False

    def collect_completed(self) -> Iterator[Checkpoint]:
        """Add each checkpoint that the chief has finished writing to the index, and yield it."""
        for _ in range(self._cluster.broadcast_from_chief(self.writer.count_completed()) if self.writer.pending else 0):
            checkpoint, _ = self.writer.pending.popleft()
            self._index = [*(each for each in self._index if each.step != checkpoint.step), checkpoint]
            yield checkpoint

    def restore(self, state: RunState) -> dict[str, Any]:
        """Restore the state, the variables and the data position. Return `state.json`, or {} if there is none."""
        # The chief goes first, because it renames corrupt checkpoints.
        loaded = self._load_latest_valid_checkpoint() if self._cluster.is_chief else None
        if self._cluster.broadcast_from_chief(loaded is not None) and loaded is None:
            loaded = self._load_latest_valid_checkpoint()
        if loaded is None:
            return {}
        stored, arrays = loaded
        other_prefixes = "averaged/", "data/", LAYER_STATE_PREFIX
        saved = {key: array.shape for key, array in arrays.items() if not key.startswith(other_prefixes)}
        expected = {key: tuple(variable.shape) for key, variable in self._step.variables.items()}
        if "layer_names" not in stored:  # release 0.1.0 did not save these, so they keep their initial values
            expected = {key: shape for key, shape in expected.items() if not key.startswith("update/")}
        if keys := [key for key in saved | expected if saved.get(key) != expected.get(key)]:
            raise UsageError(f"The run in {self._run_dir} has other variables than this task: {', '.join(keys[:8])}.")
        self._step.variables.assign({key: arrays[key] for key in expected})
        set_layer_states(self._model, decode_layer_states(arrays))  # init_from may have replaced the model's own
        refresh_cached_weights(self._model)
        self._step.built_task.set_phase(stored["phase"])
        self._iterator.set_phase(stored["phase"])
        self._iterator.set_state(checkpoint_format.select_prefix("data/", arrays))
        state.load_dict(stored)
        state.best = next(iter(checkpoint_format.rank_checkpoints(self._index, state.monitor.mode)), None)
        self.is_dirty = False
        return stored

    @cached_property
    def _model_entries(self) -> dict[str, Any]:
        """The entries of `state.json` that let another model find its counterparts among the arrays."""
        keys = {id(variable): key for key, variable in self._step.variables.items()}
        variables = named_plain_variables(self._model).items()
        return {
            "weights": list(named_weights(self._model)),
            "layer_names": collect_layer_names(self._model),
            "plain_variables": {name: keys[id(x)] for name, x in variables if keys.get(id(x), "").startswith("other/")},
        }

    @cached_property
    def _layer_states(self) -> Arrays:
        """Encoded at the first save, which follows `trainer.init_from`."""
        return encode_layer_states(self._model)

    def _take_snapshot(self) -> dict[str, Any]:
        variables = self._step.variables
        tensors = variables.take_snapshot()
        if self._step.apply_weight_averages():
            averages = checkpoint_format.select_prefix("weights/", variables.take_snapshot())
            variables.assign(tensors)
            tensors |= {f"averaged/weights/{index}": tensor for index, tensor in averages.items()}
        return (
            tensors | self._layer_states | {f"data/{key}": array for key, array in self._iterator.get_state().items()}
        )

    def _load_latest_valid_checkpoint(self) -> tuple[dict[str, Any], Arrays] | None:
        """Build the index. Corrupt checkpoints are skipped with a warning. Fails if no valid checkpoint remains."""
        if self._cluster.is_chief:
            tidy(self._run_dir / "checkpoints")
        states, errors = checkpoint_format.read_states(self._run_dir)
        checkpoints = [describe_checkpoint(*item) for item in states.items()]

        def load_first_valid(candidates: Iterable[Checkpoint]) -> tuple[dict[str, Any], Arrays] | None:
            for path in (candidate.path for candidate in candidates if candidate.path not in errors):
                try:
                    return states[path], checkpoint_format.read_arrays(path)
                except CorruptCheckpointError as error:
                    errors[path] = error
            return None

        if (latest := load_first_valid(reversed(checkpoints))) is None:
            if errors or any(self._run_dir.glob("checkpoints/damaged-*")):
                advice = f"No checkpoint in {self._run_dir} is valid, and none is overwritten. Choose another run_dir."
                raise UsageError("\n".join([*map(str, errors.values()), advice]))
            return None
        ranking = checkpoint_format.rank_checkpoints(checkpoints, latest[0]["mode"])
        if ranking and ranking[0].step != latest[0]["step"]:
            load_first_valid(ranking)  # verify the best weights now, rather than when the run needs them at its end
        for path, reason in errors.items() if self._cluster.is_chief else ():
            say(f"{reason} It is skipped, and kept as {checkpoint_format.quarantine_checkpoint(path).name}.")
        self._index = [checkpoint for checkpoint in checkpoints if checkpoint.path not in errors]
        return latest
