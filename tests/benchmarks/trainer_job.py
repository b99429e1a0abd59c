"""An end-to-end job through the Python API: `trainer_job.py digits|fashion|FILE.csv EPOCHS [PLUGIN ...]`."""

import sys
from importlib.metadata import entry_points

import core
from core.models import mlp

source, epochs, *plugin_names = sys.argv[1:]


def load_csv():
    from hooktrain_tables import load

    return load(source, "kind")


data = {"digits": core.digits, "fashion": core.fashion_mnist}.get(source, load_csv)()
model = mlp(data, [128], 0) if source == "fashion" else mlp(data)
plugins = [entry_points(group="hooktrain.plugins")[name].load()() for name in plugin_names]
core.Trainer(core.Supervised(model), data, duration=f"{epochs}ep", run_dir="run", plugins=plugins).fit()
