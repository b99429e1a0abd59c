defaults: [_self_, /any_optimizer@_here_]
_target_: keras.optimizers.RMSprop
learning_rate: 0.001
rho: null
momentum: null
epsilon: null
centered: null
