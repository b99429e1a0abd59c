"""Padding counts in no loss or metric, also after the layers at which Keras drops the mask."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import core
from core.tasks.masks import get_recovered_mask, recover_masks
from core.testing import tiny_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

TOKENS = np.array([[1, 2, 3, 4], [5, 0, 0, 0], [6, 7, 0, 0], [8, 0, 0, 0]], "int32")
LABELS, MASK = TOKENS % 3, TOKENS > 0


def build_rnn(**options):
    return layers.SimpleRNN(4, return_sequences=True, unroll=True, **options)


def build_model(encode, length=4):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((length,), dtype="int32")
    return keras.Model(tokens, layers.Dense(3)(encode(layers.Embedding(9, 4, mask_zero=True)(tokens))))


def compute_masked_metrics(logits, labels=LABELS, mask=MASK):
    losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True).numpy()
    return [losses[mask].mean(), (np.argmax(logits, -1) == labels)[mask].mean()]


ENCODERS = {
    "stacked": (lambda x: layers.Bidirectional(build_rnn())(build_rnn()(x)), MASK),
    "time distributed": (lambda x: layers.TimeDistributed(layers.Dense(2))(x), MASK),
    "with states": (lambda x: layers.Bidirectional(build_rnn(return_state=True))(x)[0], MASK),
    "backwards": (lambda x: build_rnn(go_backwards=True)(x), MASK[:, ::-1]),
    "cast": (lambda x: build_rnn(dtype="mixed_bfloat16")(x), MASK),
    "residual": (lambda x: layers.Add()([x, build_rnn()(x)]), MASK),
    "concatenation": (lambda x: layers.Concatenate()([x, build_rnn()(x)]), MASK),
    "nested model": (lambda x: keras.Sequential([build_rnn(), layers.Dropout(0.1)])(x), MASK),
    "pooled": (lambda x: layers.GlobalAveragePooling1D()(build_rnn()(x)), None),
    "last state": (lambda x: layers.SimpleRNN(2, unroll=True)(build_rnn()(x)), None),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_mask_is_recovered_and_outputs_are_unchanged(name):
    encode, expected_mask = ENCODERS[name]
    with recover_masks(model := build_model(encode)):
        outputs = model(TOKENS)
    np.testing.assert_array_equal(get_recovered_mask(outputs), expected_mask)
    np.testing.assert_array_equal(outputs, model(TOKENS))


def test_padding_is_excluded_after_rnn(tmp_path):
    model, split = build_model(build_rnn()), (TOKENS, LABELS)
    expected, task = compute_masked_metrics(model(TOKENS)), core.Supervised(model, keras.optimizers.SGD(0.0))
    metrics = tiny_trainer(tmp_path, task=task, data=core.Data(split, split), duration=1).fit()["metrics"]
    for name in ("train", "val"):
        assert [metrics[f"{name}/loss"], metrics[f"{name}/accuracy"]] == pytest.approx(expected, 1e-5)
    assert not model.layers[2].supports_masking


def test_loss_and_metric_per_sequence_apply_no_recovered_mask(tmp_path):
    def sum_outputs(target, output):
        return tf.reduce_sum(output, [1, 2])

    model = build_model(build_rnn())
    task = core.Supervised(model, keras.optimizers.SGD(0.0), sum_outputs, [sum_outputs])
    metrics = tiny_trainer(tmp_path, task=task, data=core.Data((TOKENS, LABELS)), duration=1).fit()["metrics"]
    expected = model(TOKENS).numpy().sum((1, 2)).mean()
    assert [metrics["train/loss"], metrics["train/sum_outputs"]] == pytest.approx([expected] * 2, 1e-4)


def test_token_weight_in_metric_does_not_depend_on_padded_length(tmp_path):
    def get_label(target, output):
        return tf.cast(target, "float32")

    examples = tf.data.Dataset.from_tensor_slices(TOKENS).map(lambda tokens: tokens[tokens > 0])
    batches = examples.map(lambda tokens: (tokens, tokens % 3)).padded_batch(2)
    task = core.Supervised(build_model(layers.ReLU(), None), "sgd", metrics=[get_label])
    summary = tiny_trainer(tmp_path, task=task, data=core.Data(batches), duration=2, batch_size=2).fit()
    assert summary["metrics"]["train/get_label"] == pytest.approx(LABELS[MASK].mean())
