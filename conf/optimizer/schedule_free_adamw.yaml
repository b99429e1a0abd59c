defaults: [_self_, /any_optimizer@_here_]
_target_: keras.optimizers.ScheduleFreeAdamW
learning_rate: 0.0025
beta_1: null
beta_2: null
epsilon: null
warmup_steps: null
