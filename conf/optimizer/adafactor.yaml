defaults: [_self_, /any_optimizer@_here_]
_target_: keras.optimizers.Adafactor
learning_rate: 0.001
beta_2_decay: null
epsilon_1: null
epsilon_2: null
clip_threshold: null
relative_step: null
