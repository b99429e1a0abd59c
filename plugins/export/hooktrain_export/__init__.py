"""Exports a SavedModel, a `.keras` file, the weights and each block, for use without hooktrain."""

import json
import math
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, get_args

from pydantic import PositiveInt

import core
from core import Checkpoint, Run, UsageError, hookimpl, parse_period, unknown, write_json, write_whole

if TYPE_CHECKING:
    from hooktrain_export.formats import FormatWriter

type CheckpointSelector = Literal["best", "last", "every"]
type Format = Literal["saved_model", "keras", "weights", "blocks"]

MANIFEST_NAME = "manifest.json"
FORMAT_VERSION = 1


@dataclass
class Export:
    """Export the best and last checkpoints, or every checkpoint, in formats that load without hooktrain.

    Args:
        checkpoints: "best" and "last" write `export/best/` and `export/last/` when the run ends.
            "every" writes `export/step-N/` at each save.
        formats: The formats to write. Defaults to all that the model supports.
        block_depth: Number of nesting levels whose layers are exported as blocks.

    Raises:
        UsageError: `checkpoints` or `formats` is a string, is empty, or contains an unknown value.
    """

    name: ClassVar[str] = "export"

    checkpoints: list[CheckpointSelector] = field(default_factory=lambda: ["best", "last"])
    formats: list[Format] | None = None
    block_depth: PositiveInt = 1

    def __post_init__(self) -> None:
        for key, alias in (("checkpoints", CheckpointSelector), ("formats", Format)):
            values, choices = getattr(self, key), get_args(alias.__value__)
            if isinstance(values, str) or values == []:
                raise UsageError(
                    f"plugins.export.{key} must be a non-empty list, got {values!r}. Choose from: {', '.join(choices)}."
                )
            for value in values or ():
                if value not in choices:
                    raise unknown(f'plugins.export.{key} contains the unknown value "{value}".', value, choices)

    @hookimpl
    def on_start(self, run: Run) -> None:
        """Check which formats the model supports, and write any exports that an earlier launch missed.

        Raises:
            UsageError: `formats` lists a format that the model does not support.
        """
        if not run.is_chief:
            return
        core.tidy(run.dir / self.name)
        self._writers = self._create_writers(run)
        if run.is_training:  # the process may have been killed between a save and its export
            start = parse_period(getattr(self, "start_at", None) or 0, zero=True)
            for checkpoint in filter(start.is_reached, run.checkpoints):
                self.on_save(run, checkpoint.path)

    @hookimpl
    def on_save(self, run: Run, path: Path) -> None:
        """Export the checkpoint at `path` if `checkpoints` contains "every"."""
        if run.is_chief and "every" in self.checkpoints:
            checkpoint = next(checkpoint for checkpoint in run.checkpoints if checkpoint.path == path)
            self._export_checkpoint(run, checkpoint, path.name)

    @hookimpl
    def on_finish(self, run: Run) -> None:
        """Export the best and last checkpoints, or in a standalone evaluation, the evaluated checkpoint."""
        if not run.is_chief or run.status not in ("finished", "stopped"):
            return
        last = run.checkpoints[-1]
        selected: dict[str, Checkpoint]
        if run.is_training:
            candidates = {"best": run.best or last, "last": last}
            selected = {name: checkpoint for name, checkpoint in candidates.items() if name in self.checkpoints}
        else:
            selected = {last.path.name: last}
        for export_name, checkpoint in selected.items():
            self._export_checkpoint(run, checkpoint, export_name)
            if not run.settings.quiet:
                run.say(f"Exported step {checkpoint.step:,} to {run.dir / self.name / export_name}")

    def _create_writers(self, run: Run) -> dict[str, FormatWriter]:
        """Create a writer for each format, so that an unsupported format is detected before training."""
        from hooktrain_export import formats, serving  # deferred: config validation must not import TensorFlow

        factories: dict[str, Callable[[], FormatWriter]] = {
            "saved_model": lambda: serving.create_saved_model_writer(run),
            "keras": lambda: formats.create_keras_writer(run.model),
            "weights": lambda: formats.create_weights_writer(run.model),
            "blocks": lambda: formats.create_blocks_writer(run.model, self.block_depth),
        }
        writers = {}
        for format_name in self.formats or factories:
            try:
                writers[format_name] = factories[format_name]()
            except formats.UnsupportedFormatError as error:
                if self.formats:
                    raise UsageError(f'plugins.export.formats contains "{format_name}", but {error}') from error
                run.say(f'Skipping the export format "{format_name}": {error}')
        return writers

    def _export_checkpoint(self, run: Run, checkpoint: Checkpoint, export_name: str) -> None:
        output_directory = run.dir / self.name / export_name
        with run.weights_of(checkpoint.path) as model:
            source = {
                "step": checkpoint.step,
                "weights_sha256": core.weights_sha256(model),
                # A checkpoint saved on an interrupt is saved again with metrics, which must update its export.
                "metrics": {key: value for key, value in checkpoint.metrics.items() if math.isfinite(value)},
                "formats": sorted(self._writers),
                "block_depth": self.block_depth,
            }
            if _read_manifest_source(output_directory) == source:
                return
            # The best checkpoint is often the last, and copying is much faster than writing a second SavedModel.
            siblings = (output_directory.with_name(name) for name in ("best", checkpoint.path.name))
            identical_export = next((path for path in siblings if _read_manifest_source(path) == source), None)
            with write_whole(output_directory) as temporary_directory:
                if identical_export:
                    shutil.copytree(identical_export, temporary_directory)
                else:
                    self._write_export(run, source, temporary_directory)

    def _write_export(self, run: Run, source: Mapping[str, object], output_directory: Path) -> None:
        output_directory.mkdir()
        entries = {format_name: writer(output_directory) for format_name, writer in self._writers.items()}
        if run.data.classes is not None:
            write_json(output_directory / "classes.json", run.data.classes)
        manifest = {"format_version": FORMAT_VERSION, "source": source, **entries, "provenance": run.provenance}
        write_json(output_directory / MANIFEST_NAME, manifest)


def _read_manifest_source(export_directory: Path) -> object:
    """Return the manifest's `source` entry, or None if the manifest is missing or corrupt."""
    try:
        return json.loads((export_directory / MANIFEST_NAME).read_bytes()).get("source")
    except OSError, ValueError:
        return None
