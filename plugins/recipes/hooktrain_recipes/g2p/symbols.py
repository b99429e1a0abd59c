"""The letter and phoneme vocabularies, and conversion between symbols and ids."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

PAD, END = 0, 1
"""`END` is also the decoder's start token."""

LETTERS = ("<pad>", "<end>", *"'abcdefghijklmnopqrstuvwxyz")
_ARPABET = "AA AE AH AO AW AY B CH D DH EH ER EY F G HH IH IY JH K L M N NG OW OY P R S SH T TH UH UW V W Y Z ZH"
PHONEMES = ("<pad>", "<end>", *_ARPABET.split())


def encode(sequences: Sequence[Sequence[str]], symbols: Sequence[str]) -> NDArray[np.int32]:
    """Convert symbol sequences to a padded array of ids.

    Args:
        sequences: Words, or lists of phonemes.
        symbols: The vocabulary: `LETTERS` or `PHONEMES`.

    Returns:
        One row per sequence: its ids, then `END`, then `PAD`.

    Raises:
        KeyError: A symbol is not in `symbols`.
    """
    ids_by_symbol = {symbol: index for index, symbol in enumerate(symbols)}
    rows = np.full((len(sequences), max(map(len, sequences)) + 1), PAD, "int32")
    for row, sequence in zip(rows, sequences, strict=True):
        row[: len(sequence) + 1] = [*(ids_by_symbol[symbol] for symbol in sequence), END]
    return rows


def to_phonemes(rows: Iterable[Iterable[int]]) -> list[str]:
    """Convert rows of phoneme ids to text.

    Args:
        rows: Phoneme ids. Each row is read up to its first `END` or `PAD`.

    Returns:
        One string per row, such as "K AE T".
    """
    return [" ".join(PHONEMES[index] for index in takewhile(lambda index: index > END, row)) for row in rows]
