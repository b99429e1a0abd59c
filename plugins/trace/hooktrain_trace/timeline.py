"""Formats a profile's events as a Chrome trace and as a table of the slowest ops."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich import box
from rich.console import Group
from rich.table import Table

from core import plain


class Op(NamedTuple):
    """An op's name in the graph, and its TensorFlow op type or XLA opcode."""

    name: str
    type: str


@dataclass(frozen=True)
class Event:
    """A timed event in a profile.

    Attributes:
        device: Name of the device, such as `/host:CPU`.
        thread: Name of the thread or stream.
        name: The profiler's name for the event.
        start: Start time in microseconds.
        duration: Duration in microseconds.
        op: The op that ran. None for runtime events, and for loops and calls, which only contain other ops.
    """

    device: str
    thread: str
    name: str
    start: float
    duration: float
    op: Op | None


def format_chrome_trace(events: Sequence[Event]) -> str:
    """Serialize events for Perfetto and chrome://tracing.

    Args:
        events: The profile's events.

    Returns:
        JSON in the Trace Event Format, with one process per device.
    """
    devices = dict.fromkeys(event.device for event in events)
    threads = dict.fromkeys((event.device, event.thread) for event in events)
    process_ids = {device: pid for pid, device in enumerate(devices, 1)}
    thread_ids = {thread: tid for tid, thread in enumerate(threads, 1)}
    records: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": device}} for device, pid in process_ids.items()
    ]
    records += [
        {"ph": "M", "name": "thread_name", "pid": process_ids[device], "tid": tid, "args": {"name": thread}}
        for (device, thread), tid in thread_ids.items()
    ]
    records += [
        {
            "ph": "X",
            "name": event.op.type if event.op else event.name,
            "cat": "op" if event.op else "runtime",
            "pid": process_ids[event.device],
            "tid": thread_ids[event.device, event.thread],
            "ts": event.start,
            "dur": event.duration,
            "args": {"op": event.op.name} if event.op else {},
        }
        for event in events
    ]
    return json.dumps({"traceEvents": records})


def build_slowest_ops_table(events: Sequence[Event], row_count: int, title: str) -> Group:
    """Rank ops by their total duration.

    Args:
        events: The profile's events.
        row_count: Maximum number of ops to list.
        title: Text that precedes the totals in the heading.

    Returns:
        A rich renderable with the heading and the table.
    """
    # If ops ran on an accelerator, the host's events measure only their launch time.
    accelerator_events = [event for event in events if event.op and event.device.startswith("/device:")]
    durations_by_op: dict[Op, list[float]] = defaultdict(list)
    for event in accelerator_events or events:
        if event.op:
            durations_by_op[event.op].append(event.duration)
    total_duration = sum(map(sum, durations_by_op.values()))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, expand=True)
    for heading in ("µs", "Share", "Calls"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Op", ratio=1, no_wrap=True)
    for op, durations in sorted(durations_by_op.items(), key=lambda item: -sum(item[1]))[:row_count]:
        # A fused op is named after its last source op, so its name may not include its type.
        type_suffix = "" if op.type in op.name else f" {op.type}"
        label, op_duration = plain(op.name).append(type_suffix, "dim"), sum(durations)
        table.add_row(f"{op_duration:,.1f}", f"{op_duration / total_duration:.0%}", f"{len(durations):,}", label)
    return Group(plain(f"{title}: {total_duration:,.0f} µs in {len(durations_by_op):,} ops", "bold"), table, "")
