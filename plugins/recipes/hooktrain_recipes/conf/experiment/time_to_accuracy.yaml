# @package _global_
# The training time of a small residual network to 90% accuracy on Fashion-MNIST.
defaults:
  - /plugins: [tracker]
  - override /data: fashion_mnist
  - override /model: resnet
  - override /schedule: piecewise
  - _self_

optimizer:
  learning_rate: 0.003
schedule:
  warmup: 0.25ep
  milestones: [2ep, 2.5ep]
  factor: 0.2
trainer:
  duration: 3ep
  batch_size: 64
  log_every: 0.25ep
  eval_every: 0.5ep
  monitor: val/accuracy
plugins:
  tracker:
    goals: ["val/accuracy >= 0.9"]
