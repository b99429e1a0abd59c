defaults: [_self_, /any_optimizer@_here_]
_target_: keras.optimizers.Adagrad
learning_rate: 0.001
initial_accumulator_value: null
epsilon: null
