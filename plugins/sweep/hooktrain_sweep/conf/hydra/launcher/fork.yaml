_target_: hooktrain_sweep.Fork
n_jobs: null  # trials at once; by default one for each GPU, or else as many as the cores allow
