"""Score a run's checkpoint, on its own splits or on new data: `python -m core.evaluate run_dir=...`.

  checkpoint=best|last|STEP     the weights to use; by default the best
  out_dir=...                   the output directory; by default a new one under outputs/
  data.path=... or data=...     new data, all of which is scored
  '+plugins=[saveback]'         write the outputs, which for data without targets are predictions

The run directory is not modified.
"""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict

import core
from core.cli.builder import TrainerBuilder
from core.cli.config_store import register_saved_config
from core.cli.main import get_override_value, resolve_config, run_command
from core.common.arguments import get_keyword_parameters
from core.common.errors import UsageError
from core.common.origin import Origin
from core.storage.checkpoint_format import find_checkpoint
from core.storage.run_directory import generate_run_dir, read_config, read_manifest


def evaluate_run(config: DictConfig) -> None:
    with open_dict(config):
        source, which = Path(str(config.run_dir)).expanduser(), config.pop("checkpoint")
        config.pop("cluster", None)
        config.run_dir = config.pop("out_dir") or str(generate_run_dir())
    manifest = read_manifest(source)
    sys.path += manifest["import_paths"]
    command = shlex.join(["python", "-m", "core.evaluate", *sys.argv[1:]])
    builder = TrainerBuilder(Origin(command, resolve_config(config) | {"run_dir": str(config.run_dir)}))
    find_checkpoint(source, which)
    builder.start_tensorflow()

    keys = [override.lstrip("+~").partition("=")[0] for override in HydraConfig.get().overrides.task]
    is_new_data = any(key.split(".")[0] == "data" for key in keys)
    data = _load_new_data(builder, manifest["data"]) if is_new_data else _load_original_data(builder, manifest)
    model = None
    if is_new_data and "data" in get_keyword_parameters(builder.bind_group("model").func):
        model = core.load(source, which)  # its shapes depend on the training data, not on the new data
    builder.build_trainer(data, model).score(source, which)


def _load_original_data(builder: TrainerBuilder, manifest: dict[str, Any]) -> core.Data:
    from core.data.fingerprints import fingerprint_split

    with contextlib.chdir(manifest["directory"] if Path(manifest["directory"]).is_dir() else "."):
        data = builder.load_data()
    for name, split in data.splits.items():
        if name not in data.test and fingerprint_split(split) != manifest["data_fingerprint"].get(name):
            raise UsageError(f"The {name} split differs from the run's. To score new data, name it with data.path=...")
    return data


def _load_new_data(builder: TrainerBuilder, stored: dict[str, Any]) -> core.Data:
    data = builder.load_data(fitted=stored["fitted"], val_fraction=0, test_fraction=0)
    data.classes, data.regression = stored["classes"] if data.classes is None else data.classes, stored["regression"]
    return data


def _register_run_config() -> str:
    """Make the run's own config the one that overrides apply to."""
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        sys.exit()
    if (run_dir := get_override_value("run_dir")) is None:
        raise UsageError("Name the run to score: python -m core.evaluate run_dir=...")
    if not (manifest := read_manifest(source := Path(run_dir).expanduser())):
        raise UsageError(f"{source} holds no run.")
    if not manifest["config"]:
        raise UsageError(f"The run in {source} came from a script. Score it there, with Trainer(...).score(run).")
    return register_saved_config(read_config(source), checkpoint="best", out_dir=None)


if __name__ == "__main__":
    run_command(evaluate_run, _register_run_config)
