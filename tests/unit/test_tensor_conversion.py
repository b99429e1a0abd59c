"""Conversion of NumPy arrays to tensors."""

import numpy as np
import pytest

from core.data.tensors import align_array, to_tensor


@pytest.mark.parametrize("dtype", ["float64", "float32", ">f4", "float16", "int64", "uint8", "bool"])
def test_large_array_converts_correctly_for_any_memory_layout(dtype):
    array = np.random.RandomState(0).randint(100, size=(4500, 1000)).astype(dtype)
    read_only = align_array(array).view()
    read_only.flags.writeable = False
    for variant in (array, array.T, array[::-1], array[1:], align_array(array), read_only):
        assert np.array_equal(to_tensor(variant).numpy(), variant)
