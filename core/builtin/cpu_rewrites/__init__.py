"""Traces faster forms of the ops that are slow on a CPU. The model itself is not changed."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from core.builtin.cpu_rewrites.fast_uniform import UNIFORM_RULES
from core.builtin.cpu_rewrites.fused_batch_norm import fuse_batch_norm
from core.builtin.cpu_rewrites.gradient_rewrites import GRADIENT_RULES
from core.common.settings import Plan
from core.compat.tensorflow_internals import rewrite_ops
from core.hooks.specs import hookimpl


class CpuRewrites:
    @hookimpl
    @contextmanager
    def get_trace_context(self, model: keras.Model, plan: Plan) -> Iterator[None]:
        with rewrite_ops(GRADIENT_RULES), fuse_batch_norm(model) if plan == "graph" else rewrite_ops(UNIFORM_RULES):
            yield
