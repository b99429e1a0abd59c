"""The private Keras behavior that this plugin relies on. tests/test_export_compat.py checks its contract."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

import core


@contextmanager
def hide_compile_state(model: keras.Model) -> Iterator[None]:
    """Make a model and its nested models appear uncompiled, so that Keras saves them without an optimizer.

    The optimizer's state can belong to a later step than the exported weights, and Keras has no option to omit it
    from `.keras` and `.weights.h5` files.

    Args:
        model: The model. Its compile state is restored on exit.
    """
    # Writing to `vars` bypasses `Layer.__setattr__`, which would track the restored optimizer a second time.
    namespaces = [vars(layer) for layer in core.named_layers(model).values() if getattr(layer, "compiled", False)]
    originals = [{key: namespace.get(key) for key in ("compiled", "optimizer")} for namespace in namespaces]
    for namespace in namespaces:
        namespace.update(compiled=False, optimizer=None)
    try:
        yield
    finally:
        for namespace, original in zip(namespaces, originals, strict=True):
            namespace.update(original)
