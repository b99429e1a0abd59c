_target_: hooktrain_saveback.load
path: ???  # a directory such as RUN/saveback/test
inputs: input
targets: target  # output for distillation, prediction for pseudo-labels, null for none
weights: auto    # the column weight, if there is one
series: []       # additional columns for evaluators and plugins
pad: null        # the padding value for variable-length examples
val_fraction: 0.1
test_fraction: 0.1
