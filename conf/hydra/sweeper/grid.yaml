# Every combination of the swept values.
_target_: hydra_plugins.hooktrain_sweeper.HooktrainSweeper
strategy: core.sweep.grid.Grid
params: null  # keys to sweep, with values as on the command line
max_batch_size: null  # how many trials go to joblib or submitit at a time
