_target_: core.data.sources.fashion_mnist
path: null  # a directory with the four *-ubyte.gz files
val_fraction: 0.1
