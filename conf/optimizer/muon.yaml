defaults: [_self_, /any_optimizer@_here_]
_target_: keras.optimizers.Muon
learning_rate: 0.001
adam_beta_1: null
adam_beta_2: null
adam_weight_decay: null
epsilon: null
exclude_layers: null
exclude_embeddings: null
muon_a: null
muon_b: null
muon_c: null
adam_lr_ratio: null
momentum: null
ns_steps: null
nesterov: null
rms_rate: null
