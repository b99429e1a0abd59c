"""Plugins that are loaded through entry points."""

import re

from core.testing import last_weights
from forkserver_runner import run_forked_command
from support import INSTALLED_PLUGINS, TINY_OVERRIDES, run_command


def test_broken_plugin_fails_only_runs_that_enable_it(tmp_path):
    distribution_files = {
        "odd-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: odd\nVersion: 1.0",
        "odd-1.0.dist-info/entry_points.txt": "[hooktrain.plugins]\nodd = odd:Odd\nlost = lost:Lost\ntorn = torn:Torn",
        "odd.py": "import no_such_library",
        "torn/__init__.py": "class Torn: ...",
        "torn/torn.yaml": "every: [",
    }
    for name, text in distribution_files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert "keep_last: 2" in run_command("+plugins=[ckpt]", "--cfg=job", cwd=tmp_path).stdout
    for name, cause in {"odd": "no_such_library", "lost": "no module lost", "torn": "torn.yaml cannot be read"}.items():
        assert re.search(f"{name}.*{cause}", run_command(f"+plugins=[{name}]", cwd=tmp_path, exit_code=2).stderr)
    listing = run_command(module="core.plugins", cwd=tmp_path).stdout
    assert re.search(r"odd \(odd 1.0\)\s+Broken", listing)
    assert re.search(r"ckpt \(hooktrain-ckpt .*\n.*\n +Hooks +on_step.*\n +Settings +every=5m keep_last=2", listing)


def test_non_steering_plugins_together_leave_weights_unchanged(tmp_path, uninterrupted_run):
    names = [name for name, plugin in INSTALLED_PLUGINS.items() if not getattr(plugin, "steers", False)]
    assert {"tb", "oom"} <= set(names)
    arguments = *TINY_OVERRIDES, "trainer.duration=200", "trainer.eval_every=30", f"+plugins=[{','.join(names)}]"
    run_forked_command(*arguments, "run_dir=run", cwd=tmp_path)
    assert last_weights(tmp_path / "run") == last_weights(uninterrupted_run)
