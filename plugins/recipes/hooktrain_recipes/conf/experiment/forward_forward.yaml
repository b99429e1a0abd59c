# @package _global_
# Forward-Forward on Fashion-MNIST, training all layers and the head simultaneously.
defaults:
  - override /data: fashion_mnist
  - override /model: forward_forward
  - override /task: forward_forward
  - override /schedule: cosine
  - _self_

optimizer:
  learning_rate: 0.002
trainer:
  duration: 15ep
  batch_size: 128
  eval_every: 3ep
