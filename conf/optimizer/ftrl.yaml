defaults: [_self_, /any_optimizer@_here_]
_target_: keras.optimizers.Ftrl
learning_rate: 0.001
learning_rate_power: null
initial_accumulator_value: null
l1_regularization_strength: null
l2_regularization_strength: null
l2_shrinkage_regularization_strength: null
beta: null
