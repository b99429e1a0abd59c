"""The plain Keras baseline for end-to-end jobs: `keras_job.py digits|fashion|FILE.csv EPOCHS [FEATURE ...]`."""

import gzip
import sys
from pathlib import Path

import keras
import numpy as np
from keras import callbacks, layers

source, epochs, *features = sys.argv[1:]


def split_data(x, y, val_fraction, test_fraction):
    permutation = np.random.RandomState(0).permutation(len(y))
    boundaries = round(val_fraction * len(y)), round((val_fraction + test_fraction) * len(y))
    val, test, train = zip(*(np.split(array[permutation], boundaries) for array in (x, y)), strict=True)
    return train, val, test


def load_digits():
    from sklearn import datasets

    x, y = datasets.load_digits(return_X_y=True)
    return split_data(x / 16, y, 0.15, 0.2)


def load_fashion_mnist():
    def read_idx(name, header_size):
        with gzip.open(f"/usr/share/datasets/fashion-mnist/{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header_size)

    def read_split(prefix):
        images = read_idx(f"{prefix}-images-idx3", 16).reshape(-1, 784).astype("float32") / 255
        return images, read_idx(f"{prefix}-labels-idx1", 8)

    (x, y), test = read_split("train"), read_split("t10k")
    return (x[6000:], y[6000:]), (x[:6000], y[:6000]), test


def load_csv():
    import pyarrow.csv

    table = pyarrow.csv.read_csv(source)
    x = np.stack([column.to_numpy() for column in table.drop(["kind"]).columns], 1).astype("float32")
    y = table["kind"].combine_chunks().dictionary_encode().indices.to_numpy()
    return split_data((x - x.mean(0)) / x.std(0), y, 0.15, 0.2)


def build_model():
    hidden = [layer for units in (256, 128) for layer in (layers.Dense(units, "relu"), layers.Dropout(0.2))]
    hidden = [layers.Dense(128, "relu")] if source == "fashion" else hidden
    model = keras.Sequential([keras.Input(train[0].shape[1:]), *hidden, layers.Dense(int(train[1].max()) + 1)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


train, val, test = {"digits": load_digits, "fashion": load_fashion_mnist}.get(source, load_csv)()
callback_factories = {
    "tb": lambda: callbacks.TensorBoard("tb"),
    "trace": lambda: callbacks.TensorBoard("trace", profile_batch=2),
    "ckpt": lambda: callbacks.BackupAndRestore("backup", delete_checkpoint=False),
    "plateau": callbacks.ReduceLROnPlateau,
    "report": lambda: callbacks.CSVLogger("history.csv"),
}
fit_callbacks = [factory() for name, factory in callback_factories.items() if name in features]
fit_callbacks.append(callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True))
model = build_model()
history = model.fit(*train, batch_size=32, epochs=int(epochs), validation_data=val, callbacks=fit_callbacks, verbose=2)
model.load_weights("best.weights.h5")
assert model.evaluate(*test, verbose=0)[1] > 0.8

if "saveback" in features:
    import pyarrow.parquet

    x, y = test
    matrices = {"input": x, "output": model.predict(x, verbose=0)}
    columns = {
        name: pyarrow.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
        for name, matrix in matrices.items()
    }
    pyarrow.parquet.write_table(pyarrow.table({"id": np.arange(len(y)), "target": y, **columns}), "test.parquet")
if "export" in features:
    Path("export").mkdir()
    model.export("export/saved_model", verbose=False)
    model.save("export/model.keras")
if "report" in features:
    import matplotlib.pyplot as plt

    for axes, name in zip(plt.subplots(1, 2)[1], ("loss", "accuracy"), strict=True):
        axes.plot(np.transpose([history.history[name], history.history[f"val_{name}"]]))
    plt.savefig("curves.png")
