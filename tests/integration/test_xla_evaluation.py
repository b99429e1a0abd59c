"""Evaluation of sequence models under XLA."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import core
from core.testing import tiny_trainer
from output_collector import OutputCollector
from support import build_dense

CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def build_gru_encoder():
    return keras.layers.GRU(6, dropout=0.3)


def build_attention_encoder():
    embeddings = keras.Input((5, 4))
    attended = keras.layers.MultiHeadAttention(2, 3, dropout=0.3)(embeddings, embeddings, use_causal_mask=True)
    return keras.Model(embeddings, keras.layers.GlobalAveragePooling1D()(keras.layers.LayerNormalization()(attended)))


def build_token_trainer(run_dir, transform_tokens, *plugins, build_encoder=build_gru_encoder, final_layers=()):
    """Return a trainer and its validation split, whose inputs are `transform_tokens(training_tokens)`."""
    keras.utils.set_random_seed(0)
    layers = [keras.Input((5,), dtype="int32"), keras.layers.Embedding(9, 4), build_encoder(), build_dense(3)]
    tokens, labels = np.random.RandomState(0).randint(9, size=(21, 5)), np.arange(21) % 3
    data = core.Data((tokens, labels), (transform_tokens(tokens.copy()), labels))
    task = core.Supervised(keras.Sequential([*layers, *final_layers]))
    trainer = tiny_trainer(run_dir, *plugins, task=task, data=data, plan="auto", duration=1, eval_batch_size=8)
    return trainer, data.val["val"]


@pytest.mark.parametrize("build_encoder", [build_gru_encoder, build_attention_encoder])
@pytest.mark.slow
def test_xla_evaluation_gives_same_loss_with_and_without_output_collection(tmp_path, build_encoder):
    trainer, val = build_token_trainer(tmp_path / "baseline", np.flipud, build_encoder=build_encoder)
    with trainer:
        trainer.train(1)
        loss = trainer.evaluate()["val/loss"]
        assert any(getattr(each, "_xla_function", None) for each in trainer.run._inference._compiler._cache.values())
    logits = core.load(tmp_path / "baseline")(val.inputs)
    assert loss == pytest.approx(float(CROSS_ENTROPY(val.targets, logits)), 1e-5)
    collector = OutputCollector()
    trainer, _ = build_token_trainer(tmp_path / "with_plugin", np.flipud, collector, build_encoder=build_encoder)
    assert trainer.fit()["best"]["value"] == loss
    np.testing.assert_allclose(collector.get_series("val", "output"), logits, atol=1e-6)


class EvaluationOnlyStringOps(keras.layers.Layer):
    def call(self, x, training=False):
        return x if training else x + tf.cast(tf.strings.length(tf.as_string(x)), x.dtype) * 0


def test_evaluation_only_op_unsupported_by_xla_gives_correct_loss(tmp_path):
    trainer, val = build_token_trainer(tmp_path, np.flipud, final_layers=[EvaluationOnlyStringOps()])
    with trainer:
        trainer.train(1)
        assert trainer.run.plan == "xla_loop"
        expected = CROSS_ENTROPY(val.targets, trainer.run.model(val.inputs))
        assert trainer.evaluate()["val/loss"] == pytest.approx(float(expected), 1e-5)


def test_out_of_range_embedding_index_is_rejected_in_validation_arrays(tmp_path):
    def insert_out_of_range_token(tokens):
        tokens[10, 2] = 9
        return tokens

    with pytest.raises(core.UsageError, match="Row 10 of the val split has the embedding id 9"):
        build_token_trainer(tmp_path, insert_out_of_range_token)[0].fit()
