"""Paths for a model's layers and weights that are the same in every process. Checkpoints store them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import keras

from core.common.errors import UsageError, unknown
from core.compat.keras_internals import list_child_layers, list_default_layer_names


def named_layers(layer: keras.Layer) -> dict[str, keras.Layer]:
    """Return every layer inside `layer` by its path, such as `encoder/dense`. `layer` itself has the path ""."""
    found: dict[int, tuple[str, keras.Layer]] = {}

    def visit_layer(path: str, parent: keras.Layer) -> None:
        if id(parent) not in found:
            found[id(parent)] = path, parent
            children = list_child_layers(parent)
            for name, child in zip(_make_unique(map(_get_stable_name, children)), children, strict=True):
                visit_layer(f"{path}/{name}".lstrip("/"), child)

    visit_layer("", layer)
    return dict(found.values())


def named_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Return `layer.weights`, in their order, by paths such as `encoder/dense/kernel`."""
    paths: dict[int, str] = {}
    for path, owner in reversed(named_layers(layer).items()):  # the innermost owner names a weight
        weights = [weight for weight in owner.weights if id(weight) not in paths]
        names = _make_unique(re.sub(r"^variable_\d+$", "variable", weight.name) for weight in weights)
        paths |= {id(weight): f"{path}/{name}".lstrip("/") for name, weight in zip(names, weights, strict=True)}
    return {paths[id(weight)]: weight for weight in layer.weights}


def collect_layer_names(layer: keras.Layer) -> dict[str, str]:
    """Return each layer's name by its path. They differ for names such as `dense_7`, which paths renumber."""
    return {path: each.name for path, each in named_layers(layer).items() if path}


def find_layer(model: keras.Model, name: str, key: str) -> tuple[str, keras.Layer]:
    """Return the path and layer for `name`: a path, a path's suffix or a layer's name. `key` is the setting."""
    path = resolve_path(collect_layer_names(model), name, key)
    return path, named_layers(model)[path]


def resolve_path(layer_names: Mapping[str, str], name: str, key: str, model_description: str = "the model") -> str:
    """Return the path that `name` refers to. A layer's own name takes precedence over a renumbered one."""
    components, ranks = name.split("/")[::-1], {}
    for path in layer_names:
        ancestor, is_own_name = path, []
        for component in components:
            parent, _, stable_name = ancestor.rpartition("/")
            if not ancestor or component not in (layer_names[ancestor], stable_name):
                break
            is_own_name.append(component == layer_names[ancestor])
            ancestor = parent
        else:
            ranks[path] = is_own_name, not ancestor
    if not ranks:
        choices = [f"{path.rpartition('/')[0]}/{own_name}".lstrip("/") for path, own_name in layer_names.items()]
        raise unknown(f'{key} names "{name}", which is not a layer of {model_description}.', name, choices, "Layers")
    best_rank = max(ranks.values())
    matches = [path for path, rank in ranks.items() if rank == best_rank]
    if len(matches) > 1:
        raise UsageError(f'{key} names "{name}", which is ambiguous. It matches: {", ".join(matches)}.')
    return matches[0]


def match_paths(layer_names: Mapping[str, str], source_names: Mapping[str, str], part: str = "") -> dict[str, str]:
    """Map each path of `layer_names` to its counterpart inside the source's layer `part`, which may not exist.

    Siblings such as `dense_1` and `dense_2` match by name if the source has all their names, and otherwise by index.
    """
    groups: dict[tuple[str, str], list[str]] = {}
    for path, name in layer_names.items():  # parents come first
        groups.setdefault((path.rpartition("/")[0], re.sub(r"_\d+$", "", name)), []).append(path)
    by_name = {(path.rpartition("/")[0], name): path for path, name in source_names.items()}
    matches = {"": part}
    for (parent, _), paths in groups.items():
        named = [by_name.get((matches[parent], layer_names[path]), "") for path in paths]
        indexed = [f"{matches[parent]}/{path.rpartition('/')[2]}".lstrip("/") for path in paths]
        matches.update(zip(paths, named if all(named) and len(set(named)) == len(named) else indexed, strict=True))
    return matches


def is_generated_name(name: str) -> bool:
    """Return whether `name` has the form that Keras generates for its own layers."""
    return re.sub(r"^(forward|backward)_|_\d+$", "", name) in list_default_layer_names()


def _get_stable_name(layer: keras.Layer) -> str:
    """Keras numbers generated names per process, so `dense_7` becomes `dense`."""
    stem = re.sub(r"_\d+$", "", layer.name)
    is_class_name = stem.replace("_", "") == type(layer).__name__.replace("_", "").lower()
    return stem if is_class_name or is_generated_name(stem) else str(layer.name)


def _make_unique(names: Iterable[str]) -> Iterator[str]:
    counts: Counter[str] = Counter()
    used = set()
    for name in names:
        while (unique_name := f"{name}_{counts[name]}" if counts[name] else name) in used:
            counts[name] += 1
        used.add(unique_name)
        yield unique_name
