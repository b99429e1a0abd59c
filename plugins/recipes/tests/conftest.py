import gzip
import struct

import numpy as np
import pytest

import core


@pytest.fixture(scope="session")
def idx_directory(tmp_path_factory):
    """The digits dataset, upscaled and stored in Fashion-MNIST's IDX format: 640 training and 200 test images."""
    directory, digits = tmp_path_factory.mktemp("idx"), core.digits().train
    images = np.pad(np.kron(digits.inputs, np.full((3, 3), 255)), [(0, 0), (2, 2), (2, 2)])
    for prefix, rows in {"train": slice(640), "t10k": slice(640, 840)}.items():
        for name, array in {"images-idx3": images[rows], "labels-idx1": digits.targets[rows]}.items():
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (directory / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.astype("u1").tobytes()))
    return directory
