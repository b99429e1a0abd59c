"""Loading Fashion-MNIST and `.npz` files."""

import gzip

import numpy as np
import pytest

import core
from core.data import sources


def test_fashion_mnist_loads_from_directory_and_splits_validation_from_training(tmp_path):
    for prefix, image_count in (("train", 20), ("t10k", 4)):
        images = np.arange(image_count, dtype="uint8").repeat(784)
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(image_count)))
    data = sources.fashion_mnist(tmp_path)
    train, val, test = (np.round(255 * split.inputs[:, 0, 0]).tolist() for split in data.splits.values())
    assert (sorted(train + val), len(val), test) == (list(range(20)), 2, [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("array_lengths", "expected"),
    [
        ({"x": 20, "y": 20}, {"train": 16, "val": 2, "test": 2}),
        ({"X_train": 20, "y_train": 20, "test_x": 5, "test_y": 5}, {"train": 18, "val": 2, "test": 5}),
        ({"x": 20, "y": 19}, "differ in length"),
        ({"x": 0, "y": 0}, "is empty"),
        ({"x": 20, "labels": 20}, 'an array "labels"'),
        ({"y": 20}, "lacks inputs"),
    ],
)
def test_npz_file_is_split_or_rejected(tmp_path, array_lengths, expected):
    np.savez(tmp_path / "data.npz", **{name: np.zeros(length) for name, length in array_lengths.items()})
    if isinstance(expected, str):
        with pytest.raises(core.UsageError, match=expected):
            sources.arrays(tmp_path / "data.npz")
    else:
        assert {name: len(split) for name, split in sources.arrays(tmp_path / "data.npz").splits.items()} == expected


def test_npz_file_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.array([{}, {}]))
    with pytest.raises(core.UsageError, match="cannot be read"):
        sources.arrays(tmp_path / "data.npz")
