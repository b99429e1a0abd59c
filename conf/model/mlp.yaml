_target_: core.models.mlp
hidden: [256, 128]
dropout: 0.2
activation: relu
batch_norm: false
