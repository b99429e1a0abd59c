"""Builds a combination's Keras model, optimizer, loss and metrics, as a user would. Uses no hooktrain code."""

import keras
from keras import layers, ops

from fuzz_data import CLASS_COUNT, FEATURE_COUNT, IMAGE_SHAPE, SEQUENCE_LENGTH, VOCABULARY_SIZE

HIDDEN_SIZE = 5
HUBER_DELTA = 0.5
SUM_LOSS_FACTOR = 0.05
# With Keras' default of 1e-7, an adaptive optimizer ignores the scale of the gradients, which hides a wrong divisor,
# and amplifies the rounding error of a gradient that should be zero, such as a bias' before batch normalization.
OPTIMIZER_EPSILON = 0.03


class ActivationPenalty(layers.Layer):
    """Calls `add_loss` with the "mean" or the "sum" of its squared inputs."""

    def __init__(self, reduction, **options):
        super().__init__(**options)
        self.reduction, self.supports_masking = reduction, True

    def call(self, inputs):
        squares = ops.square(ops.cast(inputs, "float32"))
        self.add_loss(0.3 * ops.mean(squares) if self.reduction == "mean" else 0.01 * ops.sum(squares))
        return inputs

    def get_config(self):
        return super().get_config() | {"reduction": self.reduction}


def build_model(combination, policy):
    """Reset Keras' global state and seeds, and return a model whose layers have the dtype policy `policy`."""
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(combination.seed)
    keras.config.set_dtype_policy(policy)
    try:
        stack = [*build_encoder(combination), *build_hidden_layers(combination), *build_head(combination)]
        model = keras.Sequential(stack)
    finally:
        keras.config.set_dtype_policy("float32")
    if combination.frozen_layer:
        model.get_layer(combination.frozen_layer).trainable = False
    return model


def build_encoder(combination):
    if combination.encoder == "dense":
        return [keras.Input((FEATURE_COUNT,))]
    if combination.encoder == "convolution":
        convolution = layers.Conv2D(3, 2, activation="relu")
        return [keras.Input(IMAGE_SHAPE), convolution, layers.MaxPooling2D(), layers.Flatten()]

    embedding = layers.Embedding(VOCABULARY_SIZE, 3, "glorot_normal", mask_zero=combination.has_mask)
    stack = [keras.Input((SEQUENCE_LENGTH,), dtype="int32"), embedding]
    if combination.encoder == "embedding":
        return stack if combination.has_token_targets else [*stack, layers.GlobalAveragePooling1D()]
    rnn_class = layers.GRU if combination.encoder == "gru" else layers.LSTM
    rnn = rnn_class(3, return_sequences=combination.has_token_targets)
    return [*stack, layers.Bidirectional(rnn) if combination.encoder == "bidirectional" else rnn]


def build_hidden_layers(combination):
    options = {}
    if combination.penalty in ("kernel", "activity"):
        options[f"{combination.penalty}_regularizer"] = keras.regularizers.L2(0.03)
    stack = [layers.Dense(HIDDEN_SIZE, "tanh", bias_initializer="glorot_normal", name="hidden", **options)]
    if combination.penalty in ("add_loss_mean", "add_loss_sum"):
        stack.append(ActivationPenalty(combination.penalty.removeprefix("add_loss_")))
    if combination.normalization == "layer":
        stack.append(layers.LayerNormalization(epsilon=0.05, name="normalization"))
    if combination.normalization == "batch":
        stack.append(layers.BatchNormalization(momentum=0.8, epsilon=0.05, name="normalization"))
    if combination.has_dropout:
        stack.append(layers.Dropout(0.3))
    return stack


def build_head(combination):
    width, activation = (1, "sigmoid") if combination.targets == "binary" else (CLASS_COUNT, "softmax")
    dense = layers.Dense(width, None if combination.outputs_logits else activation)
    if combination.head.startswith("time_distributed"):
        return [layers.TimeDistributed(dense)]
    if combination.head.startswith("reshaped"):
        return [dense, layers.Reshape((SEQUENCE_LENGTH, width) if combination.has_token_targets else (width,))]
    return [dense]


def build_optimizer(combination):
    options = {combination.clipping: 0.2} if combination.clipping else {}
    if combination.has_ema:
        options |= {"use_ema": True, "ema_momentum": 0.6}
    adaptive_options = options | {"learning_rate": 0.02, "epsilon": OPTIMIZER_EPSILON}
    match combination.optimizer:
        case "sgd":
            optimizer = keras.optimizers.SGD(0.03, momentum=0.8, **options)
        case "adam":
            optimizer = keras.optimizers.Adam(**adaptive_options)
        case "nadam":
            optimizer = keras.optimizers.Nadam(**adaptive_options)
        case "rmsprop":
            optimizer = keras.optimizers.RMSprop(**adaptive_options)
        case "adamw":
            optimizer = keras.optimizers.AdamW(weight_decay=0.1, **adaptive_options)
    if combination.initial_loss_scale:
        return keras.optimizers.LossScaleOptimizer(optimizer, combination.initial_loss_scale)
    return optimizer


def compute_sparse_loss(labels, logits):
    return ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def compute_log_error(targets, outputs):
    return ops.mean(ops.log1p(ops.square(targets - outputs)), axis=-1)


def compute_info_nce(targets, outputs):
    similarities = ops.matmul(outputs, ops.transpose(targets))
    return ops.logsumexp(similarities, axis=-1) - ops.sum(outputs * targets, axis=-1)


def compute_sum_loss(targets, outputs):
    return SUM_LOSS_FACTOR * ops.sum(ops.square(targets - outputs))


def compute_batch_mean(targets, outputs):
    return ops.mean(ops.square(outputs))


def build_loss(combination):
    options = {"from_logits": combination.outputs_logits}
    return {
        ("sparse", "default"): None,
        ("sparse", "name"): "sparse_categorical_crossentropy",
        ("sparse", "object"): keras.losses.SparseCategoricalCrossentropy(**options),
        ("sparse", "function"): compute_sparse_loss,
        ("one_hot", "name"): "categorical_crossentropy",
        ("one_hot", "object"): keras.losses.CategoricalCrossentropy(**options),
        ("binary", "name"): "binary_crossentropy",
        ("binary", "object"): keras.losses.BinaryCrossentropy(**options),
        ("continuous", "name"): "mse",
        ("continuous", "object"): keras.losses.Huber(HUBER_DELTA),
        ("continuous", "function"): compute_log_error,
        ("continuous", "info_nce"): compute_info_nce,
        ("continuous", "sum"): compute_sum_loss,
    }[combination.targets, combination.loss]


def list_metrics(combination):
    return [compute_batch_mean if name == "batch_mean" else name for name in combination.metrics]
