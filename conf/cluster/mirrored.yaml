_target_: core.Mirrored
devices: null  # all GPUs; without GPUs, the number of logical CPU devices
