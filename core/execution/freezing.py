"""Freezes layers for a run or a phase, and restores their `trainable` flags afterwards."""

from collections.abc import Iterable, Sequence

import keras

from core.common.errors import UsageError
from core.compat.keras_internals import list_child_layers
from core.storage.layer_paths import find_layer, named_layers
from core.tasks.phases import Phase


class LayerFreezer:
    """Uses Keras' `trainable` flag, so that a frozen batch norm keeps its statistics too."""

    def __init__(self, model: keras.Model, frozen_names: Sequence[str]) -> None:
        self._model = model
        self._always_frozen = [find_layer(model, name, "trainer.freeze")[1] for name in frozen_names]
        self._original_flags = self._read_flags()
        self._is_changed = False

    def apply_phase(self, phase: Phase | None) -> bool:
        """Set the flags for `phase`. Return whether it trains a layer that the model itself has frozen."""
        self.restore_flags()
        frozen, has_unfrozen = list(self._always_frozen), False
        if phase is not None:
            key = f'The phase "{phase.name}"'
            frozen += [find_layer(self._model, name, key)[1] for name in phase.freeze]
            if phase.train is not None:
                trained = {name: find_layer(self._model, name, key)[1] for name in phase.train}
                frozen_ids = _collect_ids(frozen)
                for name in (name for name, layer in trained.items() if id(layer) in frozen_ids):
                    raise UsageError(
                        f'{key} has nothing to train in "{name}", which trainer.freeze or its own freeze covers. '
                        "Remove the layer from one of the lists."
                    )
                has_unfrozen = self._train_only(list(trained.values()))
        for layer in frozen:
            _set_trainable(layer, trainable=False)
            self._is_changed = True
        return has_unfrozen

    def restore_flags(self) -> None:
        if self._is_changed:
            self._write_flags(self._original_flags)
        self._is_changed = False

    def _train_only(self, layers: Sequence[keras.Layer]) -> bool:
        """Freeze everything outside `layers`. Unfreeze those with no trainable weight, and return whether any has."""
        self._is_changed = True
        unfrozen = [x for x in layers if x.weights and not any(weight.trainable for weight in x.weights)]
        for layer in unfrozen:
            _set_trainable(layer, trainable=True)
        inside_ids, listed_ids = _collect_ids(layers), set(map(id, layers))
        flags = {key: flag and key in inside_ids for key, flag in self._read_flags().items()}
        # A frozen layer reports no trainable weights, so every layer that contains a listed one must be trainable.
        flags |= {id(x): True for x in named_layers(self._model).values() if listed_ids & _collect_ids([x])}
        self._write_flags(flags)
        return bool(unfrozen)

    def _read_flags(self) -> dict[int, bool]:
        return {id(each): each.trainable for each in [*named_layers(self._model).values(), *self._model.weights]}

    def _write_flags(self, flags: dict[int, bool]) -> None:
        def write_layer(layer: keras.Layer) -> None:
            # A flag propagates inwards, so a shared layer is written again after each of its parents.
            layer.trainable = flags.get(id(layer), layer.trainable)
            for child in list_child_layers(layer):
                if id(child) not in ancestor_ids:
                    ancestor_ids.add(id(child))
                    write_layer(child)
                    ancestor_ids.remove(id(child))

        ancestor_ids = {id(self._model)}
        write_layer(self._model)
        for weight in self._model.weights:
            weight.trainable = flags.get(id(weight), weight.trainable)


def _set_trainable(layer: keras.Layer, *, trainable: bool) -> None:
    for each in named_layers(layer).values():
        each.trainable = not trainable  # TensorFlow skips the setter if the value is unchanged
        each.trainable = trainable


def _collect_ids(layers: Iterable[keras.Layer]) -> set[int]:
    """Return the ids of `layers`, and of all layers and weights inside them."""
    return {id(each) for layer in layers for each in [*named_layers(layer).values(), *layer.weights]}
