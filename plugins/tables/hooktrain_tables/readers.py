"""Base classes of the readers for each file format."""

import codecs
import io
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from core import UsageError, unknown
from hooktrain_tables.columns import ColumnChunk, get_column_key

type Chunk = list[ColumnChunk]

HEAD_BYTES = 1 << 20


class TableReader(ABC):
    """Reads a file with named columns, one chunk of rows at a time.

    Attributes:
        path: The file.
        column_names: The normalized names of its columns.
        estimated_row_count: A conservative estimate of its row count, for the early `data.max_gb` check.
        delimiter: The field delimiter, or None if the format has none.
        notes: Non-fatal diagnostics for the user.
    """

    path: Path
    column_names: list[str]
    estimated_row_count = 0
    delimiter: str | None = None
    notes: Sequence[str] = ()

    @abstractmethod
    def read_chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """Read the file from its first data row.

        Args:
            names: The columns to read, spelled as in `column_names`.

        Yields:
            Non-empty chunks, each with one `ColumnChunk` per name.

        Raises:
            UsageError: The file is malformed.
        """

    def find_column(self, name: str) -> str | None:
        """Return the file's spelling of `name`, ignoring case and extra whitespace, or None if it is absent.

        Raises:
            UsageError: Several columns match.
        """
        candidates = self._names_by_key.get(get_column_key(name), [])
        matches = [candidate for candidate in candidates if candidate == name] or candidates
        if len(matches) > 1:
            raise UsageError(f'{self.path} has {len(matches)} columns named "{name}". Give each a unique name.')
        return matches[0] if matches else None

    def require_column(self, name: str, required_by: str) -> str:
        """Return the file's spelling of `name`.

        Args:
            name: The column to find.
            required_by: What requires the column, such as "data.target", for the error message.

        Raises:
            UsageError: No column matches, or several do.
        """
        if (match := self.find_column(name)) is None:
            problem = f'{self.path} has no column "{name}", which {required_by} requires.'
            raise unknown(problem, name, self.column_names, "Columns")
        return match

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names_by_key = defaultdict(list)
        for name in self.column_names:
            names_by_key[get_column_key(name)].append(name)
        return names_by_key


class TextReader(TableReader):
    """Base class of the readers for text files, which may be compressed.

    Args:
        path: The file.
        encoding: The text encoding, or None to detect it.

    Attributes:
        head: The first `HEAD_BYTES` of the file, decoded.

    Raises:
        UsageError: The file is empty or binary, or `encoding` is unknown.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        with pa.input_stream(path) as stream:
            head = stream.read(HEAD_BYTES)
        if not head.strip():
            raise UsageError(f"{path} is empty.")
        self.estimated_row_count = int(0.8 * head.count(b"\n") * path.stat().st_size / len(head))
        self.encoding = encoding or _detect_encoding(head)
        try:
            self.head = head.decode(self.encoding, "replace").removeprefix("\ufeff")
        except LookupError:
            raise UsageError(f'data.encoding is "{encoding}", which is not a known Python text encoding.') from None
        if "\0" in self.head:
            raise UsageError(f"{path} is not text. Save it as CSV, or set data.encoding to its encoding.")
        if not encoding and self.encoding == "cp1252":
            self.notes = [f"{path} is not UTF-8, and is decoded as cp1252. Set data.encoding to override this."]

    def open_text(self, errors: str = "strict") -> io.TextIOWrapper:
        """Open the decompressed file as text, with `errors` as the codec's error handler."""
        return io.TextIOWrapper(pa.input_stream(self.path), self.encoding, errors)

    def build_decode_error(self) -> UsageError:
        """Build the error that names the first line that cannot be decoded."""
        with self.open_text("replace") as lines:
            line_number = next((number for number, line in enumerate(lines, 1) if "\ufffd" in line), 1)
        return UsageError(
            f"{self.path}, row {line_number}: the text is not {self.encoding}.\n"
            "Set the file's encoding, such as data.encoding=cp1252 for a file from Excel on Windows."
        )


def _detect_encoding(head: bytes) -> str:
    """Choose among the three encodings that spreadsheets write.

    Statistical detectors are not used because they misclassify some valid UTF-8 as a legacy code page.
    """
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        codecs.utf_8_decode(head, "strict", False)  # `head` may end inside a multibyte character
    except UnicodeError:
        return "cp1252"
    return "utf-8"
