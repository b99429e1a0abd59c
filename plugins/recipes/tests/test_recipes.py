"""Command-line tests of the installed distribution. They require only the core, recipes and pytest."""

import json
import subprocess
import sys


def run_module(working_directory, module, *arguments):
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=working_directory, capture_output=True, text=True)


class TestConformance:
    def test_plugin_listing_includes_experiments(self, tmp_path):
        listing = run_module(tmp_path, "core.plugins").stdout
        for name in ("blocks", "g2p", "segment", "forward_forward", "time_to_accuracy"):
            assert f"experiment={name}" in listing

    def test_recipe_trains_from_one_command(self, tmp_path, idx_directory):
        overrides = [f"data.path={idx_directory}", "model.hidden=[64,64]", "trainer.batch_size=16", "run_dir=run"]
        result = run_module(tmp_path, "core.train", "+experiment=forward_forward", *overrides)
        assert result.returncode == 0, result.stderr
        assert json.loads((tmp_path / "run/summary.json").read_text())["metrics"]["test/accuracy"] > 0.7

    def test_invalid_setting_fails_without_traceback(self, tmp_path):
        result = run_module(tmp_path, "core.train", "+experiment=forward_forward", "model.hidden=[]")
        assert result.returncode == 2
        assert "model.hidden" in result.stderr and "Traceback" not in result.stderr
