"""The `SaveBack` plugin, which selects the evaluations to write and their output directories."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PositiveInt

import core
from core import Evaluation, Run, Series, UsageError, hookimpl, unknown
from hooktrain_saveback import manifests
from hooktrain_saveback.manifests import Format

if TYPE_CHECKING:
    from hooktrain_saveback.writer import DatasetWriter


@dataclass
class SaveBack:
    """Writes an evaluation's series as a dataset to `saveback/SPLIT/step-N/` in the run directory.

    Args:
        splits: The validation and test splits to write. Defaults to all if `on_evaluation` is true, and otherwise to
            the test splits, or the validation splits if there are none.
        format: The format of the part files.
        series: The columns besides "id". Defaults to all, except in the "text" format.
        converter: A function, or its dotted name, that maps one example's dict to a dict, a list of dicts, or None to
            drop the example.
        on_evaluation: Whether to write at every evaluation, in addition to the final one.
        part_rows: The maximum number of rows per part file.

    Raises:
        UsageError: An argument is invalid. Split, series and converter names are checked when the run starts.
    """

    name: ClassVar[str] = "saveback"

    splits: list[str] | None = None
    format: Format = "parquet"
    series: list[str] | None = None
    converter: Callable[[dict[str, Any]], Any] | str | None = None
    on_evaluation: bool = False
    part_rows: PositiveInt = 100_000

    def __post_init__(self) -> None:
        if self.format not in manifests.SUFFIXES:
            raise unknown(f'plugins.saveback.format is "{self.format}".', self.format, manifests.SUFFIXES)
        for key, names in (("splits", self.splits), ("series", self.series)):
            if isinstance(names, str) or names == []:
                raise UsageError(
                    f"plugins.saveback.{key} is {names!r}. Set it to a non-empty list of names, or to null."
                )
        if self.part_rows < 1:
            raise UsageError(f"plugins.saveback.part_rows is {self.part_rows}, but it must be at least 1.")
        self._writer: DatasetWriter | None = None

    @hookimpl
    def on_start(self, run: Run) -> None:
        self._splits = self._select_splits(run)
        self._converter_function = (
            _import_converter(self.converter) if isinstance(self.converter, str) else self.converter
        )
        for split in self._splits:
            if self.series and run.is_training:  # reject a misspelled name before training, not after it
                self._select_series(run, split, run.sample(split))
            if run.is_chief:
                core.tidy(run.dir / self.name / split)

    @hookimpl
    def wants_outputs(self, run: Run, result: Evaluation) -> bool:
        self._abort_write()
        return result.split in self._splits and (result.final or self.on_evaluation)

    @hookimpl
    def on_outputs(self, run: Run, result: Evaluation, series: Series) -> None:
        if run.is_chief and result.examples == 0:  # the evaluated weights are not loaded before the first batch
            self._writer = self._open_writer(run, result)
        if self._writer:
            self._writer.write_batch(self._select_series(run, result.split, series))

    @hookimpl
    def on_outputs_end(self, run: Run, result: Evaluation) -> None:
        if not self._writer:
            return
        checkpoint_paths = {checkpoint.step: str(checkpoint.path.resolve()) for checkpoint in run.checkpoints}
        row_count = self._writer.commit(
            examples=result.examples,
            metrics=result.metrics,
            classes=run.data.classes,
            regression=run.data.regression,
            checkpoint=checkpoint_paths.get(result.step) if result.final else None,
            provenance=run.provenance,
        )
        if result.final and not run.settings.quiet:
            run.say(f"Saved back {row_count:,} rows to {self._writer.output_directory}")
        self._writer = None

    @hookimpl
    def on_finish(self) -> None:
        self._abort_write()

    def _abort_write(self) -> None:
        """Discard the incomplete dataset of an interrupted evaluation."""
        if self._writer:
            self._writer.abort()
        self._writer = None

    def _open_writer(self, run: Run, result: Evaluation) -> DatasetWriter | None:
        """Return a writer to the first unused directory, or None if an identical dataset already exists."""
        from hooktrain_saveback.writer import DatasetWriter

        source = self._describe_source(run, result)
        default_directory = run.dir / self.name / result.split / f"step-{result.step:08}"
        directory, suffixes = default_directory, itertools.count(2)
        while directory.exists():
            if manifests.is_reusable(directory, source):
                if result.final and not run.settings.quiet:
                    run.say(f"The {result.split} split is already saved in {directory}")
                return None
            directory = default_directory.with_name(f"{default_directory.name}-{next(suffixes)}")
        if directory != default_directory:
            run.say(
                f"{default_directory} is corrupt, or has different weights, data or settings. "
                f"Keeping it, and writing to {directory.name}."
            )
        include_id = self.format != "text" or "id" in (self.series or ())
        return DatasetWriter(directory, source, self.format, self.part_rows, self._converter_function, include_id)

    def _describe_source(self, run: Run, result: Evaluation) -> dict[str, Any]:
        """Return the manifest's `source` entry: everything that determines the rows."""
        eval_limits = {key: getattr(run.settings, key) for key in ("eval_batches", "eval_examples")}
        return {
            "split": result.split,
            "step": result.step,
            "weights_sha256": core.weights_sha256(run.model),
            "data_fingerprint": run.provenance["data_fingerprint"][result.split],
            "caps": eval_limits if result.kind == "val" else {},
            "format": self.format,
            "series": self.series and list(self.series),
            "converter": self._converter_function and core.fingerprint_function(self._converter_function),
            "postprocess": {step.name: core.fingerprint_function(step.function) for step in run.task.postprocess},
        }

    def _select_splits(self, run: Run) -> list[str]:
        val, test = list(run.data.val), list(run.data.test)
        if not val and not test:
            raise UsageError("saveback has nothing to write: the data has no validation or test split.")
        for split in self.splits or ():
            if split not in val + test:
                raise unknown(f'plugins.saveback.splits names "{split}", which is not evaluated.', split, val + test)
        return self.splits or (val + test if self.on_evaluation else test or val)

    def _select_series(self, run: Run, split: str, series: Series) -> Series:
        names = self.series or list(series)
        if self.format == "text" and not self.series and not self._converter_function:
            derived_names = [step.name for step in run.task.postprocess if step.name in series]
            output_names = [name for name in series if name.partition(".")[0] == "output"]
            names = derived_names[-1:] or (["prediction"] if "prediction" in series else output_names)
        for name in names:
            if name not in series:
                raise unknown(
                    f'plugins.saveback.series names "{name}", which the {split} split does not have.', name, series
                )
        leading_names = [] if self.format == "text" and "id" in names else ["id"]
        return {name: series[name] for name in [*leading_names, *names]}


def _import_converter(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = core.import_object(name, "plugins.saveback.converter")
    if not callable(function):
        raise UsageError(f'plugins.saveback.converter is "{name}", which is not a function, such as mine.convert.')
    return function
