"""Fingerprints of users' functions."""

from functools import partial

import pytest
import tensorflow as tf

from core import fingerprint_function


def compile_function(source):
    exec(source, namespace := {"partial": partial, "tf": tf})
    return namespace["f"]


@pytest.mark.parametrize(
    "template",
    [
        "def f(x): return x * {}",
        "def f(x): return x[:{}]",
        "def f(x): return x in {{'a', {}}}",
        "def f(x, *, scale={}): return x * scale",
        "def f(x): return lambda: x + {}.5",
        "f = (lambda scale: lambda x: x * scale)({})",
        "f = partial(pow, exp={})",
        "f = tf.function(lambda x: x * {})",
        "class F:\n def __call__(self, x): return x * {}\nf = F()",
        "class F:\n def run(self, x): return x * {}\nf = F().run",
    ],
)
def test_fingerprint_changes_with_constants_but_not_with_comments(template):
    sources = template.format(2), f"# moved\n\n{template.format(2)}  # commented", template.format(3)
    original, moved, edited = (fingerprint_function(compile_function(source)) for source in sources)
    assert original == moved != edited
