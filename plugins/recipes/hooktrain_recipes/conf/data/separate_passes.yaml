# Fashion-MNIST for task=forward_forward: an epoch is a positive pass and then a negative one.
_target_: hooktrain_recipes.forward_forward.passes.load
path: null  # a directory with the four *-ubyte.gz files
val_fraction: 0.1
