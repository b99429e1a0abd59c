defaults: [_self_, /any_optimizer@_here_]
_target_: keras.optimizers.Lion
learning_rate: 0.001
beta_1: null
beta_2: null
