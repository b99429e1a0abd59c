# What every Keras optimizer takes. Here and in each option, null leaves Keras' default.
weight_decay: null
clipnorm: null
clipvalue: null
global_clipnorm: null
use_ema: null
ema_momentum: null
ema_overwrite_frequency: null
loss_scale_factor: null
