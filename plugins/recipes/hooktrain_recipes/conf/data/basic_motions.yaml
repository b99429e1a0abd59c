_target_: hooktrain_recipes.motions.load
path: null  # a directory with BasicMotions_TRAIN.ts and BasicMotions_TEST.ts; null uses the aeon package's copy
window: 256
train_windows: 4096
