"""`task=g2p`: grapheme-to-phoneme conversion."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

import core
from hooktrain_recipes.g2p.scores import phoneme_error_rate, word_error_rate
from hooktrain_recipes.g2p.symbols import PAD, to_phonemes


class Pronunciation(core.Task):
    """Trains with teacher forcing, and evaluates with greedy decoding.

    Args:
        model: A `Pronouncer`.
        optimizer: The optimizer, or its name.
    """

    def __init__(self, model: keras.Model, optimizer: keras.Optimizer | str | Mapping[str, Any] = "adam") -> None:
        super().__init__(
            model,
            optimizer,
            postprocess=[
                core.Derive("reference", to_phonemes, "target"),
                core.Derive("pronunciation", to_phonemes, "output"),
            ],
            evaluators=[
                core.Evaluator(error_rate, "pronunciation", "reference", mode="min", on_train=True)
                for error_rate in (word_error_rate, phoneme_error_rate)
            ],
        )

    def outputs(self, batch: core.Batch, training: bool) -> tf.Tensor:
        """Return teacher-forced logits in training, and decoded phoneme ids in evaluation."""
        if training:
            return self.model.compute_teacher_forced_logits(batch.inputs, batch.targets)
        return self.model(batch.inputs)

    def losses(self, batch: core.Batch, outputs: tf.Tensor, training: bool) -> core.Loss:
        """Return the teacher-forced cross-entropy of each phoneme, with zero weight at padding."""
        logits = outputs if training else self.model.compute_teacher_forced_logits(batch.inputs, batch.targets)
        values = tf.nn.sparse_softmax_cross_entropy_with_logits(batch.targets, tf.cast(logits, tf.float32))
        return core.Loss(values, weights=tf.cast(batch.targets != PAD, tf.float32))
