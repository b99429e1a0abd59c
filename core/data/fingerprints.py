"""Data fingerprints, with which a resumed run detects that its data has changed."""

from collections.abc import Buffer, Iterator
from typing import Any

import keras
import numpy as np
import xxhash
from numpy.typing import NDArray

from core.data.batch import Split, Stream
from core.data.pipelines import get_batch_spec

MAX_HASHED_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20


def fingerprint_split(split: Split | Stream) -> str:
    digest = xxhash.xxh3_128()
    for content in _serialize_split(split) if isinstance(split, Split) else _serialize_stream(split):
        digest.update(content)
    return digest.hexdigest()


def _serialize_split(split: Split) -> Iterator[Buffer]:
    for array in [*split.arrays.list_tensors(), *([] if split.ids is None else [split.ids])]:
        yield from _serialize_array(array)


def _serialize_array(array: NDArray[Any]) -> Iterator[Buffer]:
    """Yield the whole array, or evenly spaced pieces if it exceeds `MAX_HASHED_BYTES`."""
    yield repr(array.shape).encode()
    row_count = max(1, _PIECE_BYTES * len(array) // max(1, array.nbytes))
    for start in range(0, len(array), row_count * (1 + array.nbytes // MAX_HASHED_BYTES)):
        piece = array[start : start + row_count]
        is_text = array.dtype.kind in "OT"
        yield repr(piece.tolist()).encode() if is_text else np.ascontiguousarray(piece).view(np.uint8)


def _serialize_stream(stream: Stream) -> Iterator[Buffer]:
    """Yield a stream's shapes, its length, its embedded arrays and the sizes of the files that it names."""
    yield repr([(spec.shape.as_list(), spec.dtype.name) for spec in get_batch_spec(stream).list_tensors()]).encode()
    if isinstance(stream.source, keras.utils.PyDataset):
        yield repr(stream.source.num_batches).encode()
        return
    yield repr(int(stream.source.cardinality())).encode()
    yield from stream.graph.constant_digests
