# The workers are those in TF_CONFIG.
_target_: core.MultiWorker
timeout: 5m  # the longest that a worker waits for the others
