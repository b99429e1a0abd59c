"""Rewrites checkpoints as release 0.1.0 wrote them."""

import shutil

from core.storage.checkpoint_format import read_arrays, read_state, write_checkpoint


def downgrade_checkpoints(run_dir):
    """Remove the entries that release 0.1.0 did not store from every checkpoint of `run_dir`."""
    for path in list(run_dir.glob("checkpoints/step-*")):
        state = {key: value for key, value in read_state(path).items() if key not in ("layer_names", "plain_variables")}
        arrays = {key: x for key, x in read_arrays(path).items() if not key.startswith(("update/", "layer_state/"))}
        shutil.rmtree(path)
        write_checkpoint(path, state, arrays)
