"""Stable names of model weights."""

import keras

import core


def test_weight_names_are_independent_of_previously_created_layers():
    def list_names_of_new_model():
        layers = [keras.layers.Bidirectional(keras.layers.GRU(2)), keras.layers.Dense(2), keras.layers.Dense(2)]
        return list(core.named_weights(keras.Sequential([keras.Input((3, 2)), *layers])))

    first_names = list_names_of_new_model()
    assert list_names_of_new_model() == first_names
    assert first_names[-3:] == ["dense/bias", "dense_1/kernel", "dense_1/bias"]
