_target_: hydra_plugins.hooktrain_sweeper.HooktrainSweeper
strategy: hooktrain_sweep.Search
params: null  # keys to search, with values as on the command line
n_trials: 20
sampler: tpe  # or random
startup_trials: 5  # sampled at random before TPE takes over
seed: 0
pruner: halving  # or median, or null
prune_after: 2  # evaluations
reduction: 2  # halving keeps one trial in this many
max_batch_size: 4  # how many trials go to joblib or submitit at a time
