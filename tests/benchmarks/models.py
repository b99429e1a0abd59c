"""Benchmark data and models. `build_NAME` returns the model NAME, which maps 28 × 28 images to 10 logits."""

import keras
from keras import layers

from core.data import sources

BATCH_SIZES = {
    "mlp32": 32,
    "mlp128": 32,
    "mlp512x2": 128,
    "cnn": 128,
    "gru": 64,
    "attention": 64,
    "embedding": 64,
    "batch_norm": 64,
    "lstm": 64,
    "conv1d": 64,
    "many_layers": 64,
    "two_outputs": 32,
    "cnn_normalized": 128,
}
STANDARD_MODELS = ["mlp32", "mlp128", "mlp512x2", "cnn", "gru", "attention"]
# These were not used while optimizing hooktrain.
UNSEEN_MODELS = ["embedding", "batch_norm", "lstm", "conv1d", "many_layers", "two_outputs"]


def load_fashion_mnist():
    """Return all 60,000 training images and their labels."""
    train = sources.fashion_mnist(val_fraction=0).train
    return train.inputs, train.targets


def build_classifier(*hidden_layers):
    return keras.Sequential([keras.Input((28, 28)), *hidden_layers, layers.Dense(10)])


def build_mlp32():
    return build_classifier(layers.Flatten(), layers.Dense(32, "relu"))


def build_mlp128():
    return build_classifier(layers.Flatten(), layers.Dense(128, "relu"))


def build_mlp512x2():
    return build_classifier(layers.Flatten(), layers.Dense(512, "relu"), layers.Dense(512, "relu"))


def build_cnn():
    blocks = [layer for n in (16, 32) for layer in (layers.Conv2D(n, 3, activation="relu"), layers.MaxPool2D())]
    return build_classifier(layers.Reshape((28, 28, 1)), *blocks, layers.Flatten(), layers.Dense(64, "relu"))


def build_gru():
    return build_classifier(layers.GRU(64))


def build_attention():
    image = keras.Input((28, 28))
    rows = layers.Dense(64)(image)
    attended = layers.LayerNormalization()(rows + layers.MultiHeadAttention(num_heads=4, key_dim=16)(rows, rows))
    feed_forward = layers.Dense(128, "relu")(attended)
    encoded = layers.LayerNormalization()(attended + layers.Dense(64)(feed_forward))
    return keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling1D()(encoded)))


def build_cnn_normalized():
    """Return `cnn` with batch normalization. No performance target applies to it."""

    def build_block(filters):
        return layers.Conv2D(filters, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D()

    return build_classifier(layers.Reshape((28, 28, 1)), *build_block(16), *build_block(32), layers.Flatten())


def build_embedding():
    """Return a model that quantizes each row's mean brightness to one of 1,000 tokens."""
    tokenizer = layers.Lambda(lambda x: keras.ops.cast(999 * keras.ops.mean(x, -1), "int32"), (28,))
    return build_classifier(tokenizer, layers.Embedding(1000, 16), layers.Flatten(), layers.Dense(64, "relu"))


def build_batch_norm():
    blocks = [(layers.Dense(n), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)) for n in (256, 128)]
    return build_classifier(layers.Flatten(), *(layer for block in blocks for layer in block))


def build_lstm():
    return build_classifier(layers.LSTM(48))


def build_conv1d():
    return build_classifier(
        layers.Conv1D(32, 3, activation="relu"), layers.Conv1D(32, 3, activation="relu"), layers.Flatten()
    )


def build_many_layers():
    image = keras.Input((28, 28))
    x = layers.Dense(32)(layers.Flatten()(image))
    for _ in range(12):
        x = x + layers.Dense(32, "relu")(layers.LayerNormalization()(x))
    return keras.Model(image, layers.Dense(10)(x))


def build_two_outputs():
    image = keras.Input((28, 28))
    x = layers.Dense(96, "relu")(layers.Flatten()(image))
    return keras.Model(image, [layers.Dense(10, name=name)(layers.Dense(48, "relu")(x)) for name in ("left", "right")])
