"""Parses dates and times as Unix timestamps in seconds."""

from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hooktrain_tables.columns import ColumnChunk, FloatArray
from hooktrain_tables.messages import suggest_categorical

_MONTH_PATTERN = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\pL*\.?"
DATE_LIKE_PATTERN = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    rf"|\d\d?[- ]{_MONTH_PATTERN}[- ]\d{{2,4}}|{_MONTH_PATTERN} \d\d?,? \d{{4}})(?:,?[ T]\d\d?:.*)?"
)

_DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"]
_DATE_FORMATS += ["%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"]
_TIME_FORMATS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_DATETIME_FORMATS = [date_format + time_format for date_format in _DATE_FORMATS for time_format in _TIME_FORMATS]
_FORMAT_HINT = "Write dates as 2024-01-31, or set their format, such as 'data.date_format=\"%d/%m/%Y\"'."


class DateParser:
    """Parses one column's dates, which are in ISO 8601 or in one other format.

    Args:
        date_format: The `strptime` format of the other dates, or None to infer it from `sample`.
        sample: The first non-empty cells of the column.

    Raises:
        UsageError: The order of day and month in `sample` is ambiguous.
    """

    def __init__(self, date_format: str | None, sample: ColumnChunk) -> None:
        self._date_format = date_format or (_infer_date_format(sample) if sample.is_text else None)

    def __call__(self, column: ColumnChunk) -> FloatArray:
        """Return the Unix timestamp of each cell of `column`, or NaN for an empty cell.

        Raises:
            UsageError: A cell is not a valid date.
        """
        arrow_type = column.values.type
        if pa.types.is_temporal(arrow_type):
            return _to_seconds(column.values.cast(pa.timestamp("us", getattr(arrow_type, "tz", None)), safe=False))
        text = column.to_text()
        if self._date_format is None:
            with suppress(pa.ArrowInvalid):
                return _to_seconds(text.values.cast(pa.timestamp("us")))
        encoded = text.values.dictionary_encode()
        datetimes = [
            _parse_datetime(value, self._date_format) or _parse_datetime(value, None)
            for value in encoded.dictionary.to_pylist()
        ]
        # Empty cells have the index -1, which selects the trailing NaN.
        unique_seconds = np.array([parsed.timestamp() if parsed else np.nan for parsed in [*datetimes, None]])
        seconds: FloatArray = unique_seconds[encoded.indices.fill_null(-1).to_numpy()]
        if (is_invalid := np.isnan(seconds) & ~text.get_null_mask()).any():
            hint = f"{_FORMAT_HINT} {suggest_categorical(text.name)}"
            raise text.build_error(is_invalid, "is not a date in a recognized format.", hint)
        return seconds


def _to_seconds(microsecond_timestamps: pa.Array) -> FloatArray:
    return np.asarray(microsecond_timestamps.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6)


def _parse_datetime(text: str, date_format: str | None) -> datetime | None:
    """Parse `text` with `date_format`, or as ISO 8601 if that is None. Return None on failure."""
    try:
        parsed = datetime.strptime(text, date_format) if date_format else datetime.fromisoformat(text)
    except ValueError:
        return None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC)


def _infer_date_format(sample: ColumnChunk) -> str | None:
    """Return the format that parses the most non-ISO dates in `sample`, or None if there is no candidate."""
    dates = sample.filter_rows(sample.match_pattern(DATE_LIKE_PATTERN))
    texts = [text for text in pc.unique(dates.values).to_pylist() if not _parse_datetime(text, None)]
    candidates = [candidate for candidate in _DATETIME_FORMATS if texts and _parse_datetime(texts[0], candidate)]
    parsed = {candidate: [_parse_datetime(text, candidate) for text in texts] for candidate in candidates}
    candidates.sort(key=lambda candidate: parsed[candidate].count(None))
    if len(candidates) > 1 and parsed[candidates[0]].count(None) == parsed[candidates[1]].count(None):
        for text, first, second in zip(texts, parsed[candidates[0]], parsed[candidates[1]], strict=True):
            if first != second:
                index = dates.values.index(text).as_py()
                raise dates.build_error(index, "is ambiguous: the day or the month may be first.", _FORMAT_HINT)
    return candidates[0] if candidates else None
