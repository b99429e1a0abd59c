"""Applies `trainer.precision` to the layers that have no dtype of their own."""

import keras

from core.compat.keras_internals import is_created_from_config, list_child_layers


class PrecisionOverride:
    """Sets the dtype policy of every layer that is neither quantized nor pinned to full precision.

    With `overrides_pinned`, no layer counts as pinned.
    """

    def __init__(self, model: keras.Model, precision: str | None, *, overrides_pinned: bool = False) -> None:
        self._overrides_pinned = overrides_pinned
        self._model, self._precision, self._model_policy = model, precision, model.dtype_policy
        self._default_policies = [keras.config.dtype_policy(), model.dtype_policy]
        self._is_pinned: dict[int, bool] = {}
        self._originals: list[tuple[keras.Layer, keras.DTypePolicy]] = []

    def apply(self) -> None:
        """Set the policy of each layer that no earlier call has seen, such as those that building adds."""
        if self._precision is None:
            return
        is_first_call, layers = not self._is_pinned, self._classify_layers(self._model, set())
        if is_first_call:
            layers.insert(0, self._model)
            self._is_pinned[id(self._model)] = False
        layers = [x for x in layers if not (x.quantization_mode or isinstance(x, keras.layers.InputLayer))]
        # A layer that building adds may have copied the overridden policy from its parent.
        self._originals += [(x, x.dtype_policy if is_first_call else self._model_policy) for x in layers]
        for layer in layers:
            layer.dtype_policy = self._precision

    def restore(self) -> None:
        for layer, policy in self._originals:
            layer.dtype_policy = policy

    def _classify_layers(self, parent: keras.Layer, visited_ids: set[int]) -> list[keras.Layer]:
        """Record which new layers inside `parent` are pinned, and return the other new ones."""
        visited_ids.add(id(parent))
        children, unpinned = list_child_layers(parent), []
        for child in (child for child in children if id(child) not in visited_ids):
            if id(child) not in self._is_pinned:
                self._is_pinned[id(child)] = self._check_pinned(child, parent, children)
                unpinned += [] if self._is_pinned[id(child)] else [child]
            unpinned += self._classify_layers(child, visited_ids)
        return unpinned

    def _check_pinned(self, layer: keras.Layer, parent: keras.Layer, siblings: list[keras.Layer]) -> bool:
        if self._overrides_pinned or is_half_precision(layer) or self._has_default_policy(layer):
            return False
        is_explicit = not self._has_default_policy(parent) or (parent is self._model and is_created_from_config(parent))
        if is_explicit and parent.dtype_policy.name == layer.dtype_policy.name:
            return self._is_pinned.get(id(parent), False)  # the parent has passed its dtype on
        if (is_loaded := is_created_from_config(layer)) is None:
            is_loaded = any(map(is_created_from_config, siblings))
        # A config gives every layer a dtype, so only one that differs from its siblings' is a choice.
        # A final Rescaling, as in the built-in regression models, emits values in the targets' units.
        emits_units = parent is self._model and layer is siblings[-1] and isinstance(layer, keras.layers.Rescaling)
        return not is_loaded or emits_units or any(map(is_half_precision, siblings))

    def _has_default_policy(self, layer: keras.Layer) -> bool:
        """Layers that were given no dtype share the policy object that was global when they were created."""
        return any(layer.dtype_policy is policy for policy in self._default_policies)


def is_half_precision(layer: keras.Layer) -> bool:
    return layer.compute_dtype in ("float16", "bfloat16")
