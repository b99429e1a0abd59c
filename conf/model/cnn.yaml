_target_: core.models.cnn
filters: [32, 64]
kernel_size: 3
hidden: [128]
dropout: 0.3
