"""TensorFlow's devices and threads."""

import os
import resource
import sys
from pathlib import Path

import tensorflow as tf

from core.common.errors import UsageError

DEVICE_DIRECTORY = Path("/dev")


def configure_threads(thread_count: int | None) -> int:
    """Set TensorFlow's intra-op thread count, unless `thread_count` is None. Return the count in effect."""
    current: int = tf.config.threading.get_intra_op_parallelism_threads()
    current = current or int(os.getenv("TF_NUM_INTRAOP_THREADS", 0)) or os.process_cpu_count() or 1
    if thread_count is None or thread_count == current:
        return current
    try:
        tf.config.threading.set_intra_op_parallelism_threads(thread_count)
    except RuntimeError:
        raise UsageError(
            f"This run needs {thread_count} threads, but TensorFlow has started with {current}. Before building "
            f"the model, call tf.config.threading.set_intra_op_parallelism_threads({thread_count})."
        ) from None
    return thread_count


def get_device_type() -> str:
    return "GPU" if tf.config.get_visible_devices("GPU") else "CPU"


def describe_unusable_gpu() -> str | None:
    """Return a one-line warning if the machine has an NVIDIA GPU that TensorFlow cannot use, else None."""
    is_hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if is_hidden or not any(DEVICE_DIRECTORY.glob("nvidia[0-9]*")) or tf.config.list_physical_devices("GPU"):
        return None
    return (
        "Warning: TensorFlow cannot load the CUDA libraries for this machine's GPU, so the run uses the CPU. "
        f"Install them with: pip install 'tensorflow[and-cuda]=={tf.__version__}'"
    )


def get_peak_memory() -> int:
    """Return the peak memory use in bytes: of the GPU if there is one, else of this process."""
    if get_device_type() == "GPU":
        return int(tf.config.experimental.get_memory_info("GPU:0")["peak"])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
