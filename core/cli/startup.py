"""Imports TensorFlow quickly, and without its routine log messages."""

import functools
import gc
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

# Keras imports these to read audio files and to plot, which takes longer than a small model's training.
_LAZY_MODULES = ("scipy.signal", "matplotlib", "matplotlib.patches", "matplotlib.pyplot")
# The messages that TensorFlow prints at every start, even if nothing is wrong.
_ROUTINE_MESSAGE = re.compile(
    r"^(I\d{4} |WARNING: All log messages before|=== Source Location Trace|external/xla/|$)|failed call to cuInit"
)


def import_tensorflow(thread_count: int | None) -> None:
    preload_modules()
    import tensorflow as tf

    from core.execution.devices import configure_threads

    with filter_stderr(), suppress(RuntimeError):  # raised if the devices are already initialized
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
    configure_threads(thread_count)


def preload_modules() -> None:
    """Import what a run needs, but touch no device and run no op, so that the process can still be forked."""
    if "tensorflow" not in sys.modules:
        with filter_stderr(), _pause_gc(), _hide_module("sklearn"), _import_lazily(_LAZY_MODULES):
            import keras  # noqa: F401

            import core.trainer  # noqa: F401


@contextmanager
def filter_stderr() -> Iterator[None]:
    """Filter routine messages out of file descriptor 2, to which TensorFlow's C++ code writes."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    with tempfile.TemporaryFile("w+", errors="replace") as captured:
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            has_gpu = os.path.exists("/dev/nvidiactl")  # noqa: PTH110
            sys.stderr.writelines(x for x in captured if not _ROUTINE_MESSAGE.search(x) or (has_gpu and "cuInit" in x))


@contextmanager
def _pause_gc() -> Iterator[None]:
    """The import creates a million long-lived objects. Scanning them, now and at exit, would cost over a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _hide_module(module: str) -> Iterator[None]:
    """Keras imports scikit-learn only to wrap models as its estimators. It can still be imported later."""
    is_hidden = module not in sys.modules
    if is_hidden:
        sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules[module]


@contextmanager
def _import_lazily(modules: Iterable[str]) -> Iterator[None]:
    """While the block runs, importing one of `modules` returns a proxy that imports it on first use."""
    proxies: dict[str, ModuleType] = {}

    def remove_proxies() -> None:
        while proxies:
            del sys.modules[proxies.popitem()[0]]

    def get_attribute(module: str, name: str) -> Any:
        if proxies and (name.startswith("__") or f"{module}.{name}" in proxies):
            raise AttributeError(name)  # these lookups come from the import statement itself
        remove_proxies()
        return getattr(importlib.import_module(module), name)

    for module in modules:
        package = module.partition(".")[0]
        if package not in sys.modules and importlib.util.find_spec(package):
            proxies[module] = ModuleType(module)
            vars(proxies[module])["__getattr__"] = functools.partial(get_attribute, module)
    sys.modules.update(proxies)
    try:
        yield
    finally:
        remove_proxies()
