"""A plugin that records evaluation outputs."""

import numpy as np

import core


class OutputCollector:
    """Keeps the batches of the latest pass over each split. `wants_outputs` returns `request`."""

    def __init__(self, request=True):
        self.request, self.batches_by_split = request, {}

    @core.hookimpl
    def wants_outputs(self, result):
        self.batches_by_split[result.split] = []
        return self.request

    @core.hookimpl
    def on_outputs(self, result, series):
        self.batches_by_split[result.split].append(series)

    def get_series(self, split, name):
        return np.concatenate([batch[name] for batch in self.batches_by_split[split]])
