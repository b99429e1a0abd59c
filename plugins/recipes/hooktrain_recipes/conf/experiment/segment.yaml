# @package _global_
# A 1-D U-Net labels each time step of a smartwatch recording with an activity.
defaults:
  - /plugins: [ckpt, plateau, oom, report]
  - override /data: basic_motions
  - override /model: unet
  - _self_

task:
  metrics: [accuracy, per_class]
optimizer:
  learning_rate: 0.003
trainer:
  duration: 20ep
  batch_size: 16
  epoch_examples: 512
  monitor: val/macro_f1
plugins:
  plateau:
    cut_patience: 2
    stop_patience: 6
