"""Measures the peak memory of saving back 100,000 and 1,000,000 rows: `python bench_memory.py [FORMAT...]`.

Each row count runs in a separate process. Rows are generated batch by batch, so the data itself takes no memory.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ROW_COUNTS = (100_000, 1_000_000)
MAX_MEMORY_RATIO = 1.2
BATCH_SIZE, FEATURE_COUNT, CLASS_COUNT = 500, 20, 10


def run_saveback(row_count, format, run_dir):
    import keras
    import tensorflow as tf

    import core
    from hooktrain_saveback import SaveBack

    def generate_batch(index):
        return tf.random.stateless_normal([BATCH_SIZE, FEATURE_COUNT], [index, 0]), tf.range(BATCH_SIZE) % CLASS_COUNT

    train, test = (tf.data.Dataset.range(count // BATCH_SIZE).map(generate_batch) for count in (BATCH_SIZE, row_count))
    task = core.Supervised(keras.Sequential([keras.Input((FEATURE_COUNT,)), keras.layers.Dense(CLASS_COUNT)]))
    data = core.Data(train, test=test, classes=CLASS_COUNT)
    core.Trainer(task, data, run_dir=run_dir, plugins=[SaveBack(format=format)], duration=1, quiet=True).fit()
    (manifest_path,) = Path(run_dir).glob("saveback/test/*/_manifest.json")
    assert json.loads(manifest_path.read_text())["rows"] == row_count
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def measure_peak_mib(row_count, format):
    with tempfile.TemporaryDirectory() as run_dir:
        command = [sys.executable, __file__, "--measure", str(row_count), format, run_dir]
        return float(subprocess.check_output(command).split()[-1])


def main(formats):
    ratios = []
    for format in formats:
        small_mib, large_mib = (measure_peak_mib(row_count, format) for row_count in ROW_COUNTS)
        ratios.append(large_mib / small_mib)
        print(
            f"{format}: {ROW_COUNTS[0]:,} rows {small_mib:.0f} MiB, "
            f"{ROW_COUNTS[1]:,} rows {large_mib:.0f} MiB, {ratios[-1] - 1:+.1%}"
        )
    return int(max(ratios) > MAX_MEMORY_RATIO)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        run_saveback(int(sys.argv[2]), *sys.argv[3:])
    else:
        sys.exit(main(sys.argv[1:] or ["parquet"]))
