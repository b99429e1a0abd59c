"""Start several workers on this machine, for testing: `python -m core.workers N [OVERRIDE ...]`."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

from core.cli.exit_codes import EXIT_USAGE, PROGRAM_VARIABLE
from core.common.signals import STOP_SIGNALS
from core.common.system import count_cpus


def find_free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def format_tf_config(addresses: list[str], rank: int) -> str:
    return json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}})


def main() -> int:
    count, *overrides = sys.argv[1:] or [""]
    if not count.isdigit() or int(count) < 1:
        print(__doc__, file=sys.stderr)
        return 0 if count in ("-h", "--help") else EXIT_USAGE
    addresses = find_free_addresses(int(count))
    threads = max(1, count_cpus() // len(addresses))
    defaults = {"cluster=": "multi_worker", "trainer.threads=": threads}
    added = [f"{key}{value}" for key, value in defaults.items() if not any(x.startswith(key) for x in overrides)]
    command = [sys.executable, "-m", "core.train", *added, *overrides]
    environment = os.environ | {PROGRAM_VARIABLE: f"python -m core.workers {count}"}
    workers = [
        # In its own process group, so that a Ctrl-C reaches each worker only once, through this process.
        subprocess.Popen(command, env=environment | {"TF_CONFIG": format_tf_config(addresses, rank)}, process_group=0)
        for rank in range(len(addresses))
    ]

    def forward_signal(number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    for number in (*STOP_SIGNALS, signal.SIGHUP):
        signal.signal(number, forward_signal)
    codes = [worker.wait() for worker in workers]
    return next((code if code > 0 else 128 - code for code in codes if code), 0)


if __name__ == "__main__":
    sys.exit(main())
