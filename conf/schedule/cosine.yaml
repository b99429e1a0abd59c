_target_: core.Cosine
warmup: 0
per: batch  # or epoch
floor: 0.0  # the last rate, as a share of the first
length: null  # by default, the run's first duration
