"""Several devices of one machine."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from core.common.errors import UsageError
from core.distributed.single import Cluster, MutatedVariables

if TYPE_CHECKING:
    from core.data.batch import Batch


class Mirrored(Cluster):
    """Uses the first `devices` GPUs, by default all. Without GPUs, it uses that many logical CPU devices.

    Create it before anything else uses TensorFlow, which then can no longer divide the CPU.
    """

    def __init__(self, devices: PositiveInt | None = None) -> None:
        import tensorflow as tf

        device_type = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
        if device_type == "CPU" and devices:
            cpu = tf.config.list_physical_devices("CPU")[0]
            try:
                tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * devices)
            except RuntimeError:
                raise UsageError("Create core.Mirrored before the model or data: TensorFlow has started.") from None
        available = tf.config.list_logical_devices(device_type)
        if devices and devices > len(available):
            raise UsageError(f"cluster.devices is {devices}, but there are {len(available)} GPUs.")
        self._strategy = tf.distribute.MirroredStrategy([device.name for device in available[:devices]])
        self.replica_count = self._strategy.num_replicas_in_sync

    def sum_over_replicas[T](self, compute: Callable[[Batch], T], batch: Batch, mutated: MutatedVariables) -> T:
        import tensorflow as tf

        def compute_shard() -> T:
            index = int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
            return compute(batch.get_shard(index, self.replica_count))

        def sum_shards() -> Any:
            results = self._strategy.run(tf.autograph.experimental.do_not_convert(compute_shard))
            return tf.nest.map_structure(lambda *x: tf.add_n(x), *self._strategy.experimental_local_results(results))

        # A batch with fewer examples than replicas stays on one device.
        if isinstance(size := batch.get_size(), int):
            total: T = sum_shards() if size >= self.replica_count else compute(batch)
        else:
            total = tf.cond(size >= self.replica_count, sum_shards, lambda: compute(batch))
        return total
