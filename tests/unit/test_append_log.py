"""Truncating logs to their size at a checkpoint."""

from hypothesis import given, strategies as st

import core


@given(st.lists(st.binary(max_size=5).map(lambda record: record.replace(b"\n", b"") + b"\n")), st.integers(0, 40))
def test_truncation_keeps_the_complete_records_that_fit(tmp_path_factory, records, size):
    path = tmp_path_factory.mktemp("log") / "log"
    path.write_bytes(b"".join(records) + b"incomplete")
    core.truncate_log(path, size, terminator=b"\n")
    prefixes = [b"".join(records[:count]) for count in range(len(records) + 1)]
    assert path.read_bytes() == max((prefix for prefix in prefixes if len(prefix) <= size), key=len)


def test_binary_log_is_never_extended(tmp_path):
    (path := tmp_path / "log").write_bytes(b"abcdef")
    core.truncate_log(path, 4)
    core.truncate_log(path, 100)
    assert path.read_bytes() == b"abcd"


def test_json_log_resumes_at_saved_size(tmp_path):
    log = core.JsonLog(path := tmp_path / "new/log.jsonl", None)
    log.append({"loss": float("nan")})
    size = log.get_size()
    log.append({"loss": 2})
    core.JsonLog(path, size).append({"loss": 3})
    assert path.read_text() == '{"loss": null}\n{"loss": 3}\n'
