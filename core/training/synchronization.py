"""Keeps workers consistent: at the start in their job, and at each boundary in signals, requests and time."""

import signal

import keras
import numpy as np

from core.common.errors import UsageError
from core.distributed.single import Cluster
from core.training.state import RunState

SHARED_DISK_ADVICE = "All workers need run_dir on a shared file system."


def synchronize_workers(cluster: Cluster, state: RunState, pending_signal: int | None) -> signal.Signals | None:
    """Adopt any worker's request, and the chief's time and learning rate. Return any worker's signal."""
    local = pending_signal, state.stopped_by, state.is_save_requested, state.lr_scale, state.clock.read_local_elapsed()
    signals, stop_requests, save_requests, lr_scales, times = zip(*cluster.all_gather(local), strict=True)
    state.stopped_by, state.is_save_requested = next(filter(None, stop_requests), None), any(save_requests)
    state.lr_scale, state.clock.shared_elapsed = lr_scales[0], times[0]
    return next((signal.Signals(number) for number in signals if number), None)


def check_workers_match(cluster: Cluster, subject: str, value: object, advice: str) -> None:
    values = cluster.all_gather(value)
    if ranks := [rank for rank, each in enumerate(values) if each != values[0]]:
        raise UsageError(f"Worker {ranks[0]} and the chief differ in {subject}. {advice}")


def broadcast_weights(cluster: Cluster, model: keras.Model) -> None:
    weights = [weight.value for weight in model.weights if "float" in weight.dtype]
    for weight in () if cluster.is_chief else weights:
        weight.assign(np.zeros(weight.shape, weight.dtype.as_numpy_dtype))
    cluster.all_reduce(weights)
