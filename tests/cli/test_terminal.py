"""Console output on a pseudo-terminal."""

import contextlib
import os
import pty
import re

from support import TINY_OVERRIDES, start_command


def test_terminal_shows_progress_bar_within_width_and_final_summary(tmp_path):
    master_fd, slave_fd = pty.openpty()
    phases_override = "task.phases=[{name:only,duration:1500ms,freeze:[hidden]}]"
    arguments = *TINY_OVERRIDES, phases_override, "trainer.eval_every=300ms"
    with start_command(*arguments, cwd=tmp_path, stdout=slave_fd, env={"TERM": "xterm", "COLUMNS": "80"}):
        os.close(slave_fd)
        output = b""
        with contextlib.suppress(OSError):  # reading raises EIO once the child has closed the terminal
            while chunk := os.read(master_fd, 4096):
                output += chunk
    os.close(master_fd)
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", output.decode())
    progress_bars = re.findall(
        r"[━╸╺]*\s+only epoch \d+\.\d\d .* ex/s .* left  loss [\d.]+  best [\d.]+", text.replace("\r", "\n")
    )
    assert progress_bars
    assert max(map(len, progress_bars)) <= 77
    assert re.search(r"hidden/kernel +4 × 8 +32 +frozen", text)
    assert re.search(r"lowest val/loss [\d.]+ at step [\d,]+ \(epoch", text)
    assert re.search(r"µs training, .* µs evaluating\s+Memory +[\d,]+ MiB", text)
