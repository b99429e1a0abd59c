"""An eager training loop and evaluation, written from the semantics in docs/python.md and docs/tasks.md.

Keras supplies the layers and the optimizers. Losses, masks, weights and metrics are computed here, in float64.
"""

import keras
import numpy as np
import tensorflow as tf

from fuzz_combinations import EPOCH_COUNT
from fuzz_data import build_source, generate_arrays, get_class_weights, slice_batches
from fuzz_models import HUBER_DELTA, SUM_LOSS_FACTOR, build_optimizer


def train_model(combination, model):
    """Train `model` in place. If the optimizer keeps moving averages, the model ends with those."""
    optimizer, variables = build_optimizer(combination), model.trainable_variables
    if combination.precision == "mixed_float16" and not combination.initial_loss_scale:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    optimizer.build(variables)
    for batch in iterate_training_batches(combination):
        weights = compute_weights(combination, batch, get_class_weights(combination))
        with tf.GradientTape() as tape:
            outputs = tf.cast(model(batch[0], training=True), "float64")
            total = tf.reduce_sum(compute_losses(combination, batch[1], outputs) * weights)
            loss = tf.math.divide_no_nan(total, weights.sum()) + sum_penalties(model)
            scaled_loss = optimizer.scale_loss(tf.cast(loss, "float32"))
        # Keras squares and clips a sparse gradient row by row, which is wrong if a token repeats.
        optimizer.apply([tf.convert_to_tensor(each) for each in tape.gradient(scaled_loss, variables)], variables)
    optimizer.finalize_variable_values(variables)


def evaluate_model(combination, model, tie_margin):
    """Return the lower and upper bound of each validation metric, by name.

    The bounds differ only for accuracy, where rounding may decide a prediction whose margin is below `tie_margin`.
    """
    batches = slice_batches(generate_arrays(combination, "val"), combination.batch_size)
    outputs, losses, penalties = [], [], []
    for inputs, targets, *_ in batches:
        outputs.append(tf.cast(model(inputs, training=False), "float64").numpy())
        losses.append(compute_losses(combination, targets, outputs[-1]).numpy())
        penalties.append(float(sum_penalties(model)))
    penalty = np.average(penalties, weights=[len(batch[0]) for batch in batches])

    arrays, outputs = generate_arrays(combination, "val"), np.concatenate(outputs)
    targets, weights = arrays[1], compute_weights(combination, arrays, class_weights=None)
    predictions = outputs if combination.targets == "continuous" else compute_probabilities(combination, outputs)
    means = {"loss": np.average(np.concatenate(losses), weights=weights) + penalty}
    if "mae" in combination.metrics:
        means["mae"] = np.average(np.abs(targets - predictions).mean(-1), weights=weights)
    if "batch_mean" in combination.metrics:
        means["compute_batch_mean"] = np.square(outputs).mean()
    bounds = {name: (mean, mean) for name, mean in means.items()}
    if "accuracy" in combination.metrics:
        margins = compute_margins(combination, targets, np.asarray(predictions))
        bounds["accuracy"] = tuple(np.average(margins > x, weights=weights) for x in (tie_margin, -tie_margin))
    return bounds


def iterate_training_batches(combination):
    source = build_source(combination, "train")
    for epoch in range(EPOCH_COUNT):
        if combination.source == "arrays":
            yield from slice_batches(source, combination.batch_size)
        elif combination.source == "shuffled_arrays":
            # Stored runs resume in this order, so it is part of the format.
            order = np.random.RandomState([combination.seed, epoch]).permutation(combination.train_count)
            yield from slice_batches(source, combination.batch_size, order)
        elif isinstance(source, keras.utils.PyDataset):
            yield from (source[index] for index in range(len(source)))
            source.on_epoch_end()
        else:
            dataset = source.batch(combination.batch_size) if combination.source == "unbatched_dataset" else source
            yield from dataset.as_numpy_iterator()


def get_labels(combination, targets):
    if combination.targets == "one_hot":
        return targets.argmax(-1)
    return targets[..., 0].astype(int) if combination.targets == "binary" else targets


def compute_weights(combination, batch, class_weights):
    """Return the product of sample weight, mask and class weight for each example or token."""
    inputs, targets, *sample_weights = batch
    weights = np.ones(inputs.shape[: 2 if combination.has_token_targets else 1])
    if sample_weights:
        weights *= sample_weights[0] if sample_weights[0].ndim == weights.ndim else sample_weights[0][:, None]
    if combination.has_mask and combination.has_token_targets:
        weights *= inputs != 0
    if class_weights:
        weights *= np.vectorize(class_weights.get)(get_labels(combination, targets))
    return weights


def compute_probabilities(combination, outputs):
    if not combination.outputs_logits:
        return outputs
    return tf.sigmoid(outputs) if combination.targets == "binary" else tf.nn.softmax(outputs)


def compute_losses(combination, targets, outputs):
    """Return the loss of each example or token. A loss of the whole batch is repeated for each example."""
    if combination.targets != "continuous":
        probabilities, labels = compute_probabilities(combination, outputs), get_labels(combination, targets)
        if combination.targets == "binary":
            probabilities = tf.concat([1 - probabilities, probabilities], -1)
        return -tf.math.log(tf.reduce_sum(probabilities * np.eye(probabilities.shape[-1])[labels], -1))

    targets = targets.astype("float64")
    errors = tf.abs(outputs - targets)
    match combination.loss:
        case "name":
            return tf.reduce_mean(errors**2, -1)
        case "object":
            linear_losses = HUBER_DELTA * (errors - HUBER_DELTA / 2)
            return tf.reduce_mean(tf.where(errors <= HUBER_DELTA, errors**2 / 2, linear_losses), -1)
        case "function":
            return tf.reduce_mean(tf.math.log(1 + errors**2), -1)
        case "info_nce":
            return -tf.linalg.diag_part(tf.nn.log_softmax(tf.matmul(outputs, targets, transpose_b=True)))
        case "sum":
            return SUM_LOSS_FACTOR * tf.reduce_sum(errors**2) * np.ones(len(targets))


def compute_margins(combination, targets, probabilities):
    """Return the probability of each label minus the highest probability of another class."""
    if combination.targets == "binary":
        probabilities = np.concatenate([1 - probabilities, probabilities], -1)
    is_label = np.eye(probabilities.shape[-1], dtype=bool)[get_labels(combination, targets)]
    return np.where(is_label, probabilities, 0).max(-1) - np.where(is_label, 0, probabilities).max(-1)


def sum_penalties(model):
    return sum((tf.cast(penalty, "float64") for penalty in model.losses), tf.zeros((), "float64"))
