"""Runs Python commands in processes forked from a server that has imported TensorFlow, which saves seconds each.

Tests of signals, terminals, start-up, environment variables and sweep processes need a new interpreter. They use
`support.run_command` instead.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

TIMEOUT_SECONDS = 600

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "core.trainer"])


def run_forked_command(*arguments, module="core.train", **options):
    """Run `python -m MODULE ARGUMENTS` with `run_forked_python`."""
    return run_forked_python("-m", module, *arguments, **options)


def run_forked_python(*arguments, cwd, exit_code=0, import_paths=()):
    """Run `python ARGUMENTS`, assert that it exits with `exit_code`, and return its captured output.

    `arguments` starts with `-m MODULE` or with the path of a script. `import_paths` follows `cwd` in `sys.path`.
    """
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as capture_directory:
        capture_paths = [Path(capture_directory, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_execute_in_child, args=(arguments, cwd, import_paths, capture_paths))
        process.start()
        try:
            process.join(TIMEOUT_SECONDS)
        finally:
            process.kill()  # no-op unless the join timed out or was interrupted
            process.join()
        stdout, stderr = (path.read_text() if path.exists() else "" for path in capture_paths)
    assert process.exitcode == exit_code, f"{arguments} exited with code {process.exitcode}:\n{stdout}{stderr}"
    return subprocess.CompletedProcess(arguments, exit_code, stdout, stderr)


def _execute_in_child(arguments, cwd, import_paths, capture_paths):
    for descriptor, path in enumerate(capture_paths, start=1):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    sys.path[:0] = map(str, [cwd, *import_paths])
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
