defaults: [_self_, /any_optimizer@_here_]
_target_: keras.optimizers.SGD
learning_rate: 0.01
momentum: null
nesterov: null
