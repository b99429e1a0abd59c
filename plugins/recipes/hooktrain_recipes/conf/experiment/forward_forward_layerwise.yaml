# @package _global_
# Forward-Forward on Fashion-MNIST, one layer at a time and then the head.
defaults:
  - override /data: fashion_mnist
  - override /model: forward_forward
  - override /task: forward_forward
  - _self_

task:
  classify: head
  phases:
    - {name: layer1, train: [layer1], duration: 6ep}
    - {name: layer2, train: [layer2], duration: 6ep}
    - {name: head, train: [head], duration: 6ep}
trainer:
  batch_size: 128
  eval_every: 2ep
  monitor: val/loss  # every phase reduces it, whereas the head's accuracy improves only in the last phase
