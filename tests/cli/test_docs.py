"""Runs the examples of each documentation page in a temporary directory."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_wine

from doc_pages import DOC_PAGES, format_page_id
from forkserver_runner import run_forked_python

CODE_BLOCK_PATTERN = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
# These commands take minutes or need a download or a cluster. Only their configs are composed here.
COMPOSE_ONLY_PATTERN = re.compile(r"fashion_mnist|\+experiment=(?!wide)|submitit_slurm")
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--target=site"]


@pytest.fixture
def working_directory(tmp_path):
    """A directory with the input files that the examples read."""
    wine = load_wine()
    header = ",".join(["id", *wine.feature_names, "kind"])
    rows = [
        ",".join(map(str, [index, *features, wine.target_names[label]]))
        for index, (features, label) in enumerate(zip(wine.data, wine.target, strict=True))
    ]
    (tmp_path / "wine.csv").write_text("\n".join([header, *rows]))
    (tmp_path / "new.csv").write_text("\n".join([header, *rows[:5]]))
    np.savez(tmp_path / "new.npz", x=np.random.RandomState(0).rand(40, 8, 8))
    return tmp_path


def shorten_training(arguments):
    """Return `arguments` with overrides that reduce the training time."""
    if arguments[:2] != ["-m", "core.train"] or "--help" in arguments:
        return arguments
    command_line = " ".join(arguments)
    if "=g2p" in command_line:
        return [*arguments, "trainer.duration=1", "model.units=4", "trainer.plan=graph"]
    if COMPOSE_ONLY_PATTERN.search(command_line):
        single_run_overrides = [argument for argument in arguments[2:] if argument != "-m" and "range(" not in argument]
        return [*arguments[:2], *single_run_overrides, "--cfg=job"]
    extra_overrides = ["hydra.sweeper.n_trials=2"] if "=search" in command_line else []
    if "task.phases" not in command_line and not re.search(r"duration=\dep", command_line):
        extra_overrides.append("trainer.duration=2ep")
    return [*arguments, *extra_overrides, "trainer.plan=graph"]


def run_python(directory, *arguments):
    run_forked_python(*arguments, cwd=directory, import_paths=[directory / "site"])


def run_console_block(directory, text):
    for command_line in re.findall(r"^\$ (.*)", text.replace("\\\n", " "), re.MULTILINE):
        program, *arguments = shlex.split(command_line, comments=True)
        if program == "python" and "venv" not in arguments:
            run_python(directory, *shorten_training(arguments))
        elif [program, *arguments] == ["pip", "install", "./heartbeat"]:
            subprocess.run([*PIP_INSTALL, *arguments[1:]], cwd=directory, check=True, capture_output=True)


@pytest.mark.parametrize("page", DOC_PAGES, ids=format_page_id)
def test_examples_run(page, working_directory):
    script = ""
    for language, title, text in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if file_name := title or (re.match(r"# (\w+\.py)\n", text) or [0, ""])[1]:
            (working_directory / file_name).parent.mkdir(parents=True, exist_ok=True)
            (working_directory / file_name).write_text(text)
        elif language == "python":
            script += text
        elif language == "console":
            run_console_block(working_directory, text)
    if script:
        (working_directory / "example.py").write_text(script)
        run_python(working_directory, "example.py")
    if page.name == "writing-a-plugin.md":
        assert (working_directory / "alive/heartbeat").exists()
