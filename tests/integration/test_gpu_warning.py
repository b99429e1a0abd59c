"""The warning for a GPU whose CUDA libraries are missing."""

import pytest

from core.execution import devices
from core.testing import tiny_trainer


@pytest.mark.parametrize(
    ("device_file", "visible_devices", "warning_count"),
    [("nvidia0", None, 1), ("nvidia0", "0", 1), ("nvidia0", "", 0), ("nvidia0", "-1", 0), ("nvidiactl", None, 0)],
)
def test_gpu_without_libraries_warns_once(tmp_path, monkeypatch, capsys, device_file, visible_devices, warning_count):
    (tmp_path / device_file).touch()
    monkeypatch.setattr(devices, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    tiny_trainer(tmp_path / "run", duration=1).fit()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == warning_count
    assert all("uses the CPU" in line and "tensorflow[and-cuda]" in line for line in lines)
