cut_patience: 3    # evaluations without improvement before the learning rate is reduced; null disables reductions
stop_patience: 10  # evaluations without improvement before the run stops; null disables early stopping
factor: 0.5
min_delta: 0.0     # an improvement must exceed this
cooldown: 0        # evaluations after a reduction that do not count towards cut_patience
min_scale: 0.0     # lower bound, as a fraction of the scheduled learning rate
