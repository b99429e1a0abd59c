_target_: core.Piecewise
warmup: 0
per: batch  # or epoch
milestones: ???  # such as [10ep, 15ep]
factor: 0.1
