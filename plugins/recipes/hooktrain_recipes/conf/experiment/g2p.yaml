# @package _global_
# Grapheme-to-phoneme conversion by an encoder-decoder with attention.
defaults:
  - /plugins: [ckpt, preview, saveback]
  - override /data: cmudict
  - override /model: pronouncer
  - override /task: g2p
  - override /schedule: cosine
  - _self_

optimizer:
  learning_rate: 0.005
  global_clipnorm: 1.0
schedule:
  warmup: 100
trainer:
  duration: 3ep
  batch_size: 128
  log_every: 15s
  eval_every: 1m
plugins:
  ckpt:
    keep_best: 3
  preview:
    series: [id, reference, pronunciation]
  saveback:
    format: text
    series: [id, pronunciation]
