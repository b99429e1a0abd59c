"""A GRU encoder-decoder with dot-product attention.

Keras stores weights under the layers' attribute names, so renaming one would break existing weight files.
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from hooktrain_recipes.g2p.symbols import END, LETTERS, PAD, PHONEMES

MAX_PHONEMES = 32


@keras.saving.register_keras_serializable("hooktrain_recipes")
class Encoder(keras.Layer):
    """A bidirectional GRU over letter embeddings.

    Args:
        embedding: Size of the letter embeddings.
        units: GRU units in each direction.
        **kwargs: Passed to `keras.Layer`.
    """

    def __init__(self, embedding: int, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.embedding = layers.Embedding(len(LETTERS), embedding, embeddings_initializer="glorot_uniform")
        self.recurrent = layers.Bidirectional(layers.GRU(units, return_sequences=True, return_state=True, name="gru"))
        for layer in (self.recurrent, self.recurrent.forward_layer, self.recurrent.backward_layer):
            layer.supports_masking = True  # they apply the mask either way, but Keras would warn that they do not

    def build(self, input_shape: Sequence[int | None]) -> None:
        self.embedding.build(input_shape)
        self.recurrent.build((*input_shape, self.embedding.output_dim))

    def call(self, letters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return one vector per letter, and the final state of each word, for the padded ids in `letters`."""
        memory, forward_state, backward_state = self.recurrent(self.embedding(letters), mask=letters != PAD)
        return memory, tf.concat([forward_state, backward_state], -1)


@keras.saving.register_keras_serializable("hooktrain_recipes")
class Decoder(keras.Layer):
    """A GRU over phoneme embeddings, with attention over the encoder's outputs.

    Args:
        embedding: Size of the phoneme embeddings.
        units: GRU units, equal to the size of the encoder's outputs.
        **kwargs: Passed to `keras.Layer`.
    """

    def __init__(self, embedding: int, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.embedding = layers.Embedding(len(PHONEMES), embedding, embeddings_initializer="glorot_uniform")
        self.recurrent = layers.GRU(units, return_sequences=True, return_state=True)
        self.mix = layers.Dense(units, "tanh", name="mix")
        self.head = layers.Dense(len(PHONEMES), name="head")

    def build(self, previous_shape: Sequence[int | None]) -> None:
        self.embedding.build(previous_shape)
        self.recurrent.build((*previous_shape, self.embedding.output_dim))
        self.mix.build((*previous_shape, 2 * self.mix.units))
        self.head.build((*previous_shape, self.mix.units))

    def call(
        self, previous: tf.Tensor, state: tf.Tensor, memory: tf.Tensor, is_letter: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Predict the phoneme that follows each position.

        Args:
            previous: Phoneme ids, examples × positions.
            state: The GRU's initial state.
            memory: The encoder's outputs, examples × letters × units.
            is_letter: The attention mask, examples × letters. False at padding.

        Returns:
            The logits for each position, and the GRU's final state.
        """
        queries, state = self.recurrent(self.embedding(previous), initial_state=state)
        scores = tf.where(is_letter[:, None], tf.matmul(queries, memory, transpose_b=True), memory.dtype.min)
        context = tf.matmul(tf.nn.softmax(scores), memory)
        return self.head(self.mix(tf.concat([queries, context], -1))), state


@keras.saving.register_keras_serializable("hooktrain_recipes")
class Pronouncer(keras.Model):
    """Converts letter ids to phoneme ids.

    Args:
        embedding: Size of the letter and phoneme embeddings.
        units: GRU units in each direction of the encoder. The decoder has twice as many.
        **kwargs: Passed to `keras.Model`.
    """

    def __init__(self, embedding: int, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.embedding, self.units = embedding, units
        self.encoder = Encoder(embedding, units, name="encoder")
        self.decoder = Decoder(embedding, 2 * units, name="decoder")

    def build(self, input_shape: Sequence[int | None]) -> None:
        self.encoder.build(input_shape)
        self.decoder.build(input_shape)

    def call(self, letters: tf.Tensor) -> tf.Tensor:
        """Decode greedily.

        Args:
            letters: Padded letter ids, examples × letters.

        Returns:
            Padded phoneme ids, examples × `MAX_PHONEMES`.
        """
        memory, state = self.encoder(letters)
        batch_size = tf.shape(letters)[0]

        def should_continue(
            position: tf.Tensor, previous: tf.Tensor, state: tf.Tensor, is_active: tf.Tensor, phonemes: tf.Tensor
        ) -> tf.Tensor:
            return (position < MAX_PHONEMES) & tf.reduce_any(is_active)

        def decode_step(
            position: tf.Tensor, previous: tf.Tensor, state: tf.Tensor, is_active: tf.Tensor, phonemes: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            logits, state = self.decoder(previous[:, None], state, memory, letters != PAD)
            predicted = tf.where(is_active, tf.argmax(logits[:, 0], -1, tf.int32), PAD)
            phonemes = tf.where(tf.range(MAX_PHONEMES) == position, predicted[:, None], phonemes)
            return position + 1, predicted, state, predicted > END, phonemes

        previous, is_active = tf.fill([batch_size], END), tf.fill([batch_size], True)
        phonemes = tf.fill([batch_size, MAX_PHONEMES], PAD)
        return tf.while_loop(should_continue, decode_step, (0, previous, state, is_active, phonemes))[-1]

    def compute_teacher_forced_logits(self, letters: tf.Tensor, phonemes: tf.Tensor) -> tf.Tensor:
        """Predict each phoneme from the true phonemes before it.

        Args:
            letters: Padded letter ids, examples × letters.
            phonemes: Padded phoneme ids, examples × positions.

        Returns:
            Logits, examples × positions × `len(PHONEMES)`.
        """
        memory, state = self.encoder(letters)
        previous = tf.pad(phonemes[:, :-1], [[0, 0], [1, 0]], constant_values=END)
        return self.decoder(previous, state, memory, letters != PAD)[0]

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "embedding": self.embedding, "units": self.units}
