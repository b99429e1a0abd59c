"""Several processes, on one machine or many."""

import faulthandler
import json
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from core.common.errors import RunError, UsageError
from core.common.periods import Period, parse_seconds
from core.distributed.rendezvous import wait_for_workers
from core.distributed.single import Cluster, MutatedVariables

if TYPE_CHECKING:
    import tensorflow as tf

    from core.data.batch import Batch


class MultiWorker(Cluster):
    """One replica for each worker in `TF_CONFIG`. Create it before anything else uses TensorFlow.

    No worker waits longer than `timeout` for the others, at the start or later.
    """

    def __init__(self, timeout: Period = "5m") -> None:
        self._timeout, timeout_seconds = timeout, parse_seconds(timeout, "cluster.timeout")
        addresses, self.rank = _read_tf_config()
        self.worker_count = self.replica_count = len(addresses)
        self._strategy = self._create_strategy(addresses, timeout_seconds)

    def sum_over_replicas[T](self, compute: Callable[[Batch], T], batch: Batch, mutated: MutatedVariables) -> T:
        """One all-reduce carries the results and the changes to the accumulators and batch norm statistics."""
        import tensorflow as tf

        seeds, accumulators, statistics = ([tf.identity(variable) for variable in group] for group in mutated)
        for variable, seed in zip(mutated.seeds, seeds, strict=True):  # so that dropout masks differ between workers
            worker_seed = tf.add(tf.cast(seed, tf.int64), [self.rank, 0])
            variable.assign(tf.cast(tf.random.stateless_uniform([2], worker_seed, 0, 2**30, tf.int32), seed.dtype))
        for variable in mutated.accumulators:
            variable.assign(tf.zeros_like(variable))

        shard = batch.get_shard(self.rank, self.worker_count)
        results = compute(shard)
        weight = tf.cast(shard.get_size(), tf.float32) / tf.cast(batch.get_size(), tf.float32)
        deltas = [tf.identity(variable) for variable in mutated.accumulators]
        deltas += [tf.cast(x - old, tf.float32) * weight for x, old in zip(mutated.statistics, statistics, strict=True)]
        results, deltas = self._sum_tensors((results, deltas), contributes=self.rank < batch.get_size())

        for variable, seed in zip(mutated.seeds, seeds, strict=True):
            variable.assign(tf.add(seed, [0, 1]))
        variables = mutated.accumulators + mutated.statistics
        for variable, old, delta in zip(variables, accumulators + statistics, deltas, strict=True):
            variable.assign(old + tf.cast(delta, old.dtype))
        return results

    def all_reduce(self, variables: list[tf.Variable]) -> None:
        for dtype in dict.fromkeys(variable.dtype for variable in variables):
            group = [variable for variable in variables if variable.dtype == dtype]
            totals = self._sum_tensors([x.read_value() for x in group], "float64" if dtype.size > 4 else "float32")
            for variable, total in zip(group, totals, strict=True):
                variable.assign(total)

    def all_gather[T](self, value: T) -> list[T]:
        """Sum tables in which each worker fills its own row, because `strategy.gather` retraces at each call."""
        import tensorflow as tf

        encoded, width = np.frombuffer(json.dumps(value).encode(), np.uint8), 128
        while True:
            table = np.zeros((self.worker_count, 1 + width), "int32")
            table[self.rank, : 1 + min(width, len(encoded))] = len(encoded), *encoded[:width]
            table = self._strategy.reduce("SUM", tf.constant(table), axis=None).numpy()
            if table[:, 0].max() <= width:
                return [json.loads(row[1 : 1 + row[0]].astype("uint8").tobytes()) for row in table]
            width = table[:, 0].max()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        from tensorflow import errors

        try:
            yield
        except (errors.UnavailableError, errors.DeadlineExceededError, errors.AbortedError, errors.CancelledError) as e:
            raise RunError(
                f"Another worker has exited, or has not responded within cluster.timeout ({self._timeout}).\n"
                "To resume the run, restart all workers with the same commands."
            ) from e

    def _sum_tensors[T](self, tensors: T, dtype: str = "float32", contributes: Any = True) -> T:
        """Sum a nest of tensors over the workers, as one vector. Unless it `contributes`, a worker adds zeros."""
        import tensorflow as tf

        leaves = tf.nest.flatten(tensors)
        vector = tf.concat([tf.reshape(tf.cast(leaf, dtype), [-1]) for leaf in leaves], 0)
        vector = vector if contributes is True else tf.where(contributes, vector, tf.zeros_like(vector))
        total = self._strategy.reduce("SUM", tf.identity(vector), axis=None)
        parts = tf.split(total, [leaf.shape.num_elements() for leaf in leaves])
        parts = [tf.cast(tf.reshape(part, leaf.shape), leaf.dtype) for part, leaf in zip(parts, leaves, strict=True)]
        summed: T = tf.nest.pack_sequence_as(tensors, parts)
        return summed

    def _create_strategy(self, addresses: list[str], timeout_seconds: float) -> tf.distribute.Strategy:
        import tensorflow as tf

        if len(tf.config.get_visible_devices("GPU")) > 1:
            raise UsageError("Start one worker for each GPU, and give each its own with CUDA_VISIBLE_DEVICES.")
        try:
            missing = wait_for_workers(addresses, self.rank, timeout_seconds)
        except OSError as error:
            raise UsageError(f"Cannot listen at {addresses[0]}: {error.strerror}.") from None
        if missing:
            raise RunError(f"No response from {', '.join(missing)} within cluster.timeout ({self._timeout}).")
        options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=timeout_seconds)
        faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=2)  # in case a worker has died since
        try:
            return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        except RuntimeError:
            raise UsageError("Create core.MultiWorker before the model or data: TensorFlow has started.") from None
        finally:
            faulthandler.cancel_dump_traceback_later()
            # The strategy installs a native handler that swallows SIGTERM.
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def _read_tf_config() -> tuple[list[str], int]:
    """Return the workers' addresses, the chief's first, and this worker's index among them."""
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        chiefs, workers = (list(config["cluster"].get(job, ())) for job in ("chief", "worker"))
        address = {"chief": chiefs, "worker": workers}[config["task"]["type"]][int(config["task"]["index"])]
    except KeyError, ValueError, TypeError, IndexError, AttributeError:
        raise UsageError(
            'cluster=multi_worker needs TF_CONFIG, such as {"cluster": {"worker": ["a:2222", "b:2222"]}, '
            '"task": {"type": "worker", "index": 0}}.\nTo try it on this machine: python -m core.workers 2'
        ) from None
    return chiefs + workers, (chiefs + workers).index(address)
