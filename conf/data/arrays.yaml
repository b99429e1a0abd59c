_target_: core.data.sources.arrays
path: ???  # an .npz file
# Cut from the training examples, for a split that the file lacks.
val_fraction: 0.1
test_fraction: 0.1
