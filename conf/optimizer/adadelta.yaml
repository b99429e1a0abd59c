defaults: [_self_, /any_optimizer@_here_]
_target_: keras.optimizers.Adadelta
learning_rate: 0.001
rho: null
epsilon: null
