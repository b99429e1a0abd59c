"""Reduces the microbatch size after out-of-memory errors."""

import math

from core import Failure, Run, RunError, hookimpl


class Backoff:
    """Retry a call that ran out of memory with half the microbatch size. The batch size does not change."""

    name = "oom"

    @hookimpl
    def on_failure(self, run: Run, failure: Failure) -> bool:
        """Halve the microbatch size if `failure` is an out-of-memory error.

        Args:
            run: The run whose compiled call failed.
            failure: The error, with the activity and the microbatch size that caused it.

        Returns:
            Whether to retry the call.

        Raises:
            RunError: The microbatch size is already 1.
        """
        import tensorflow as tf  # deferred: config validation must not import TensorFlow

        if not isinstance(failure.error, tf.errors.ResourceExhaustedError):
            return False
        activity = "training" if failure.activity == "train" else "evaluation"
        problem = f"Out of memory after step {run.step}, in {activity} with microbatch size {failure.microbatch_size}."
        if failure.microbatch_size == 1:
            allocator_message = failure.error.message.strip().splitlines()[-1]
            raise RunError(
                f"{problem} The model or its longest example does not fit on this device.\n{allocator_message}"
            ) from failure.error
        microbatch_size = math.ceil(failure.microbatch_size / 2)
        run.hold(failure.activity, microbatch_size)
        run.say(f"{problem} Retrying with {microbatch_size}.")
        return True
