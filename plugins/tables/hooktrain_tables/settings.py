"""The `data.*` settings and `load`. Arrow and TensorFlow are not imported here, so that config validation is fast."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt

from core import UsageError

if TYPE_CHECKING:
    from core import Data

type Fraction = Annotated[float, Field(ge=0, lt=1)]
type Strings = str | Sequence[str]
type Kind = Literal["auto", "classification", "regression"]
type Fill = Literal["mean", "median"] | FiniteFloat | None
type DecimalSeparator = Literal["point", "comma"]

_REGRESSION_LOSS_PREFIXES = ("mse", "mae", "msle", "mape", "mean", "huber", "log_cosh", "logcosh", "poisson")


@dataclass(frozen=True)
class Settings:
    """The validated arguments of `load`.

    Attributes:
        split_paths: The file of each split that has its own, by split name.
        split_fractions: The fraction of `path` to hold out for each remaining split, by split name.
    """

    path: Path
    target: str
    id: str | None
    kind: Kind
    use: list[str]
    drop: list[str]
    categorical: list[str]
    numeric: list[str]
    split_paths: dict[str, Path]
    split_fractions: dict[str, float]
    split_seed: int
    fill: Fill
    missing: list[str]
    skip_unlabelled: bool
    decimal: DecimalSeparator | None
    date_format: str | None
    encoding: str | None
    max_categories: int
    max_gb: float


def load(
    path: str | Path,
    target: str,
    *,
    id: str | None = None,
    kind: Kind = "auto",
    loss: Any = None,
    use: Strings = (),
    drop: Strings = (),
    categorical: Strings = (),
    numeric: Strings = (),
    val_path: str | Path | None = None,
    test_path: str | Path | None = None,
    val_fraction: Fraction = 0.15,
    test_fraction: Fraction = 0.2,
    split_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0,
    fill: Fill = None,
    missing: Strings = (),
    skip_unlabelled: bool = False,
    decimal: DecimalSeparator | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    max_categories: PositiveInt = 1000,
    max_gb: PositiveFloat = 2,
    fitted: Mapping[str, Any] | None = None,
) -> Data:
    """Load a table, standardizing numbers and one-hot encoding categories with statistics of the training split only.

    Args:
        path: A CSV, TSV, Parquet or JSON Lines file.
        target: The column to predict.
        id: The column of row ids. Defaults to the column "id" if there is one, and otherwise to row indices.
        kind: "classification", "regression", or "auto" to infer it from `loss` and the target column.
        loss: The task's loss, as a name, a config or an object. A regression loss turns "auto" into "regression".
        use: The feature columns. Defaults to all.
        drop: The columns to exclude.
        categorical: The columns to treat as categorical, regardless of their inferred type.
        numeric: The columns to treat as numeric, regardless of their inferred type.
        val_path: A separate file for the validation split.
        test_path: A separate file for the test split.
        val_fraction: The fraction of `path` to hold out for validation, unless `val_path` is set.
        test_fraction: The fraction of `path` to hold out for testing, unless `test_path` is set.
        split_seed: The seed of the split.
        fill: The value for empty feature cells: "mean", "median" or a number. None makes them errors.
        missing: The values that count as an empty cell, matched case-insensitively.
        skip_unlabelled: Whether to skip rows whose target is empty, instead of raising an error.
        decimal: The decimal separator, "point" or "comma". Inferred by default.
        date_format: The `strptime` format of dates. Inferred by default.
        encoding: The text encoding. UTF-8, UTF-16 and cp1252 are detected by default.
        max_categories: The maximum number of categories per column, and of classes.
        max_gb: The maximum size of one file's encoded inputs, in gigabytes.
        fitted: The `fitted` attribute of an earlier result, whose encoding is then reused.

    Returns:
        The encoded splits. With `fitted`, all rows of `path` form one split, "test".

    Raises:
        UsageError: An argument or a file is invalid. For an invalid cell, the message names its row and column.
    """
    from hooktrain_tables.loading import load_for_scoring, load_for_training

    if kind not in ("auto", "classification", "regression"):
        raise UsageError(f"data.kind is {kind!r}, but it must be auto, classification or regression.")
    if isinstance(fill, str) and fill not in ("mean", "median"):
        raise UsageError(f"data.fill is {fill!r}, but it must be mean, median or a number.")
    if decimal not in (None, "point", "comma"):
        raise UsageError(f"data.decimal is {decimal!r}, but it must be point or comma.")
    split_paths = {name: Path(file).expanduser() for name, file in (("val", val_path), ("test", test_path)) if file}
    fractions = {"val": val_fraction, "test": test_fraction}
    split_fractions = {name: fraction for name, fraction in fractions.items() if fraction and name not in split_paths}
    if min(fractions.values()) < 0 or sum(split_fractions.values()) >= 1:
        raise UsageError(
            f"data.val_fraction is {val_fraction} and data.test_fraction is {test_fraction}, "
            "but they must be non-negative and sum to less than 1."
        )
    settings = Settings(
        path=Path(path).expanduser(),
        target=target,
        id=id,
        kind="regression" if kind == "auto" and _is_regression_loss(loss) else kind,
        use=_to_list(use),
        drop=_to_list(drop),
        categorical=_to_list(categorical),
        numeric=_to_list(numeric),
        split_paths=split_paths,
        split_fractions=split_fractions,
        split_seed=split_seed,
        fill=fill,
        missing=_to_list(missing),
        skip_unlabelled=skip_unlabelled,
        decimal=decimal,
        date_format=date_format,
        encoding=encoding,
        max_categories=max_categories,
        max_gb=max_gb,
    )
    return load_for_training(settings) if fitted is None else load_for_scoring(settings, fitted)


def _to_list(values: Strings) -> list[str]:
    return [values] if isinstance(values, str) else [str(value) for value in values]


def _is_regression_loss(loss: object) -> bool:
    name = loss.get("name") if isinstance(loss, Mapping) else getattr(loss, "name", loss)
    return isinstance(name, str) and name.lower().startswith(_REGRESSION_LOSS_PREFIXES)
