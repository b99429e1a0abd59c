"""hooktrain's public API, which `__init__.pyi` lists.

Names are imported on first use, so that `--help` and config errors do not wait for TensorFlow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
