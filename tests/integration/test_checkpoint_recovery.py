"""Recovery from corrupt checkpoints and failed saves."""

import json
import resource
import shutil

import pytest

import core
from core.testing import At, crash, tiny_trainer
from support import assert_identical_runs, build_scripted_trainer, read_last_state, snapshot_files


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-40])


def flip_bit(path):
    """Corrupt a stored value and keep the file parseable, so that only a checksum detects it."""
    content = bytearray(path.read_bytes())
    offset = content.index(b"\x93NUMPY") + 130 if path.suffix == ".npz" else content.index(b'"examples": ') + 12
    content[offset] ^= 2
    path.write_bytes(content)


def delete_file(path):
    path.unlink()


def list_checkpoint_entries(run_dir):
    return sorted(path.name for path in run_dir.glob("checkpoints/*"))


@pytest.mark.parametrize("corrupt_file", [truncate_file, flip_bit, delete_file])
@pytest.mark.parametrize("file_name", ["arrays.npz", "state.json"])
def test_resume_skips_corrupt_checkpoint_with_warning(reference_run, copied_run, capsys, corrupt_file, file_name):
    corrupt_file(copied_run / "checkpoints/step-00000021" / file_name)
    tiny_trainer(copied_run).fit()
    assert "step-00000021 is corrupt" in capsys.readouterr().out
    assert (copied_run / "checkpoints/damaged-step-00000021-1").is_dir()
    assert_identical_runs(copied_run, reference_run)


def test_resume_fails_if_all_checkpoints_are_corrupt(copied_run):
    for path in copied_run.glob("checkpoints/*/arrays.npz"):
        truncate_file(path)
    files_before = snapshot_files(copied_run)
    with pytest.raises(core.UsageError, match=r"No checkpoint .* is valid"):
        tiny_trainer(copied_run).fit()
    assert snapshot_files(copied_run) == files_before


def test_corrupt_best_checkpoint_falls_back_to_second_best(tmp_path):
    build_scripted_trainer(tmp_path, [0.3, 0.1, 0.5, 0.6], duration=3).fit()
    truncate_file(tmp_path / "checkpoints/step-00000002/arrays.npz")
    assert build_scripted_trainer(tmp_path, [0.3, 0.1, 0.5, 0.6]).fit()["best"]["step"] == 1


def test_checkpoint_with_newer_format_is_rejected_and_kept(copied_run):
    state_path = copied_run / "checkpoints/step-00000021/state.json"
    state_path.write_text(json.dumps(json.loads(state_path.read_text()) | {"format": 99}))
    with pytest.raises(core.UsageError, match="format 99"):
        tiny_trainer(copied_run).fit()
    assert state_path.exists()


def test_full_disk_raises_run_error_and_preserves_checkpoints(reference_run, tmp_path):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(run):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, original_limits[1]))

    with tiny_trainer(tmp_path) as trainer:
        trainer.train(7)
    try:
        with pytest.raises(core.RunError, match="Cannot save step 14"):
            tiny_trainer(tmp_path, At(8, limit_file_size)).fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert list_checkpoint_entries(tmp_path) == ["step-00000007"]
    tiny_trainer(tmp_path).fit()
    assert read_last_state(tmp_path) == read_last_state(reference_run)


def test_save_killed_between_renames_is_rolled_back(reference_run, copied_run):
    last_checkpoint = copied_run / "checkpoints/step-00000021"
    shutil.copytree(last_checkpoint, last_checkpoint.with_name(".partial-step-00000021"))
    last_checkpoint.rename(last_checkpoint.with_name(".replaced-step-00000021"))
    assert tiny_trainer(copied_run, At(21, crash)).fit()["status"] == "finished"
    assert list_checkpoint_entries(copied_run) == list_checkpoint_entries(reference_run)
