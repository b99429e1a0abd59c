_target_: core.Constant
warmup: 0
per: batch  # or epoch
