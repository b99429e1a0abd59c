"""The options of the `data` group. TensorFlow is imported late, so that their settings are validated without it."""

import gzip
import importlib.util
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from core.common.errors import UsageError, unknown

if TYPE_CHECKING:
    from core.data.splits import Data

type Fraction = Annotated[float, Field(ge=0, lt=1)]
type Columns = dict[str, NDArray[Any]]
"""The keyword arguments of a `Split`."""

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_COLUMN_NAMES = {"x": "inputs", "y": "targets", "w": "weights", "id": "ids"}


def digits(val_fraction: Fraction = 0.15, test_fraction: Fraction = 0.2) -> Data:
    """scikit-learn's 1,797 digits of 8 × 8 pixels, by E. Alpaydin and C. Kaynak (UCI)."""
    # The file is read directly, because importing scikit-learn takes as long as the training.
    package = importlib.util.find_spec("sklearn")
    assert package is not None and package.origin is not None
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    images, labels = table[:, :-1].reshape(-1, 8, 8).astype("float32") / 16, table[:, -1].astype("int32")
    splits = _split_columns({"inputs": images, "targets": labels}, val=val_fraction, test=test_fraction)
    return _create_data(splits, classes=10)


def fashion_mnist(path: Path | None = None, val_fraction: Fraction = 0.1) -> Data:
    """Zalando Research's Fashion-MNIST, from `path`, else from Debian's package, else downloaded by Keras."""
    from core.data.tensors import align_array

    if path is None and not DEBIAN_FASHION_MNIST.is_dir():
        import keras

        train, test = keras.datasets.fashion_mnist.load_data()
    else:
        train, test = (_read_idx(path or DEBIAN_FASHION_MNIST, prefix) for prefix in ("train", "t10k"))
    splits = _split_columns({"inputs": train[0], "targets": train[1]}, val=val_fraction)
    splits["test"] = {"inputs": test[0], "targets": test[1]}
    for columns in splits.values():
        columns["inputs"] = align_array(columns["inputs"], "float32")  # so that TensorFlow does not copy it
        columns["inputs"] /= 255
        columns["targets"] = columns["targets"].astype("int32")
    return _create_data(splits, classes=_FASHION_CLASSES.split(","))


def arrays(path: Path, val_fraction: Fraction = 0.1, test_fraction: Fraction = 0.1) -> Data:
    """An `.npz` file with `x` and `y`, or with `x_train`, `y_train`, `x_val`, `y_val`, `x_test`, `y_test`."""
    found: dict[str, Columns] = {}
    for key, array in _read_npz(path).items():
        words = set(key.lower().split("_"))
        part, split = words & set(_COLUMN_NAMES), (words - set(_COLUMN_NAMES)) or {"train"}
        if len(part) != 1 or len(split) != 1 or not split <= {"train", "val", "test"}:
            names = [f"{part}{end}" for end in ("", "_train", "_val", "_test") for part in _COLUMN_NAMES]
            raise unknown(f'{path} holds an array "{key}", whose role is unknown.', key, names, "Use")
        found.setdefault(split.pop(), {})[_COLUMN_NAMES[part.pop()]] = array
    if not found or not all("inputs" in parts for parts in found.values()):
        raise UsageError(f"{path} lacks inputs: each split needs an array x, such as x_train.")
    _create_data(found)  # rejects arrays of different lengths before they are split
    if "train" in found:
        fractions = {"val": val_fraction, "test": test_fraction}
        found |= _split_columns(found["train"], **{name: x for name, x in fractions.items() if name not in found})
    return _create_data(found)


def split_indices(row_count: int, **fractions: float) -> dict[str, NDArray[np.intp]]:
    """Randomly assign rows to splits. The result does not depend on the run's seed, so that runs can be compared.

    Args:
        row_count: The number of rows.
        **fractions: The fraction of the rows for each named split. "train" gets the rest.

    Returns:
        The sorted row numbers of each split that is not empty.

    Raises:
        UsageError: If no row is left for training.
    """
    sizes = {name: max(1, round(row_count * fraction)) for name, fraction in fractions.items() if fraction}
    if sum(sizes.values()) >= row_count:
        raise UsageError(f"data.val_fraction and data.test_fraction leave none of {row_count} examples to train on.")
    pieces = np.split(np.random.RandomState(0).permutation(row_count), np.cumsum(list(sizes.values()), dtype=int))
    return dict(zip([*sizes, "train"], map(np.sort, pieces), strict=True))


def _split_columns(columns: Columns, **fractions: float) -> dict[str, Columns]:
    indices = split_indices(len(columns["inputs"]), **fractions)
    return {name: {key: array[rows] for key, array in columns.items()} for name, rows in indices.items()}


def _create_data(splits: dict[str, Columns], **options: Any) -> Data:
    from core.data.batch import Split
    from core.data.splits import Data

    return Data(**{name: Split(**columns) for name, columns in splits.items()} | options)  # type: ignore[arg-type]


def _read_npz(path: Path) -> Columns:
    try:
        with path.expanduser().open("rb") as file:
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"data.path is {path}, which cannot be read as .npz: {error}") from None


def _read_idx(directory: Path, prefix: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    def read_file(name: str, header_size: int) -> NDArray[np.uint8]:
        path = directory.expanduser() / f"{prefix}-{name}-ubyte.gz"
        try:
            return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_size)
        except (OSError, EOFError) as error:
            raise UsageError(f"Cannot read Fashion-MNIST from {path}: {error}") from None

    return read_file("images-idx3", 16).reshape(-1, 28, 28), read_file("labels-idx1", 8)
