"""`data=cmudict`: the Carnegie Mellon Pronouncing Dictionary, split by word."""

import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import PositiveInt

import core
from hooktrain_recipes.extras import find_package_directory, read_lines
from hooktrain_recipes.g2p.symbols import LETTERS, PHONEMES, encode

if TYPE_CHECKING:  # validation evaluates annotations, and evaluating `core.Data` would import TensorFlow
    from core import Data

MIN_LONG_WORD_LENGTH = 10
"""Validation words with at least this many letters form the `val_long` split."""


def load(path: Path | None = None, max_train_length: PositiveInt = 14) -> Data:
    """Load each word's first pronunciation, without stress markers.

    Args:
        path: A file in CMUdict's format. Defaults to the `cmudict` package's.
        max_train_length: Training excludes words with more letters or phonemes than this, because every training
            batch is padded to the longest word. Validation and test include them.

    Returns:
        The splits `train`, `val_long`, `val` and `test`, with the words as example ids.

    Raises:
        UsageError: The file is missing, contains an unknown phoneme, or leaves a split empty.
    """
    path = path or find_package_directory("cmudict", "g2p") / "data/cmudict.dict"
    pronunciations = _read_pronunciations(path)
    words_by_split: dict[str, list[str]] = {"train": [], "val_long": [], "val": [], "test": []}
    for word, phonemes in pronunciations.items():
        split = _assign_split(word)
        if split != "train" or max(len(word), len(phonemes)) <= max_train_length:
            words_by_split[split].append(word)
    for split, words in words_by_split.items():
        if not words:
            raise core.UsageError(f"{path} has {len(pronunciations)} usable words, so the {split} split is empty.")
    train, val_long, val, test = (
        core.Split(encode(words, LETTERS), encode([pronunciations[word] for word in words], PHONEMES), ids=words)
        for words in words_by_split.values()
    )
    return core.Data(train, {"val_long": val_long, "val": val}, test)


def _assign_split(word: str) -> str:
    """Hash the spelling, so that the split depends on neither a seed nor the dictionary's version."""
    bucket = zlib.crc32(word.encode()) % 100
    if bucket < 10:
        return "test"
    if bucket < 12:
        return "val_long" if len(word) >= MIN_LONG_WORD_LENGTH else "val"
    return "train"


def _read_pronunciations(path: Path) -> dict[str, list[str]]:
    pronunciations: dict[str, list[str]] = {}
    for line_number, line in enumerate(read_lines(path), 1):
        # The pattern skips alternative pronunciations, written as word(2), and words with digits, dots or hyphens.
        if match := re.match(r"([a-z']+)\s+([^#\s][^#]*)", line, re.IGNORECASE | re.ASCII):
            phonemes = [phoneme.rstrip("012") for phoneme in match[2].split()]
            if invalid := set(phonemes) - set(PHONEMES[2:]):
                raise core.UsageError(f'{path}, line {line_number}: "{min(invalid)}" is not an ARPAbet phoneme.')
            pronunciations.setdefault(match[1].lower(), phonemes)
    return pronunciations
