"""Facts about the machine and the working directory."""

import math
import os
import subprocess
from pathlib import Path


def count_cpus() -> int:
    """Return how many CPUs this process may use, given its affinity and its container's quota."""
    cpu_count = os.process_cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cpu_count, math.ceil(int(quota) / int(period)))
    except OSError, ValueError:
        return cpu_count


def read_git_commit() -> str | None:
    """Return the working directory's commit, with the suffix `-dirty` if tracked files differ from it."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    except OSError, subprocess.SubprocessError:
        return None
