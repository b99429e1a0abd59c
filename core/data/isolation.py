"""Separates evaluation streams from the training streams that they share state with."""

import copy
from dataclasses import replace

import keras

from core.common.settings import Settings
from core.data.batch import Split, Stream
from core.data.pipeline_graph import copy_pipeline
from core.data.splits import Data


def isolate_evaluation_splits(data: Data, settings: Settings) -> tuple[dict[str, Split | Stream], list[str]]:
    """Return validation and test splits whose reads cannot change the training data, and warnings about overlaps.

    Call this before any iterator is opened, so that the copies start from the same state in every launch.
    """
    training = [split for split in data.training.values() if isinstance(split, Stream)]
    splits, warnings = data.val | data.test, []
    for name, split in splits.items():
        if not isinstance(split, Stream) or not training:
            continue
        if isinstance(split.source, keras.utils.PyDataset):
            if any(split.source is each.source for each in training):
                splits[name] = replace(split, source=_copy_without_hooks(split.source))
            continue
        graph = split.graph
        shared_ops = [op for key, op in graph.resources.items() if any(key in x.graph.resources for x in training)]
        if shared_ops or (graph.writes_variables and any(each.graph.writes_variables for each in training)):
            # A pass that stops early can truncate a cache that the training pipeline is still filling.
            is_partial = bool("TakeDataset" in graph.ops or settings.eval_batches or settings.eval_examples)
            splits[name] = replace(split, source=copy_pipeline(split.source, bypass_caches=is_partial))
        if shared_ops and shared_ops[-1].startswith("Shuffle"):
            warnings.append(
                f"Warning: The {name} split and the training data come from one shuffle that reshuffles in each epoch, "
                "so their examples overlap. Split before the shuffle, or pass reshuffle_each_iteration=False."
            )
    return splits, warnings


def _copy_without_hooks(dataset: keras.utils.PyDataset) -> keras.utils.PyDataset:
    """The copy keeps the attributes that the training epochs' hooks rebind, and calls no hook itself."""
    isolated = copy.copy(dataset)
    isolated.on_epoch_begin = isolated.on_epoch_end = lambda: None
    return isolated
