"""The number of XLA compilations. XLA reads `XLA_FLAGS` once, so this needs a new process."""

from support import run_command


def test_xla_does_not_recompile_after_first_epoch(tmp_path):
    # XLA does not log recompilations, but --xla_dump_to writes one file for each compilation.
    environment = {"XLA_FLAGS": f"--xla_dump_to={tmp_path / 'dumps'}"}
    run_command("model.hidden=[4]", "trainer.duration=3ep", "trainer.log_every=[5,7]", cwd=tmp_path, env=environment)
    assert len(list(tmp_path.glob("dumps/*before_optimizations.txt"))) == 1
