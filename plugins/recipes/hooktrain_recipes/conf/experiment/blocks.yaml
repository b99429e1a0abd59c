# @package _global_
# A model of named blocks on digits, evaluated, traced, saved and exported at listed steps.
defaults:
  - /plugins: [tb, ckpt, trace, export, saveback]
  - override /data: digits
  - override /model: blocks
  - _self_

optimizer:
  learning_rate: 0.003
trainer:
  duration: 600
  log_every: 100
  eval_every: null
  eval_at: [0, 200]
plugins:
  ckpt:
    on_evaluation: true
  trace:
    at: [0, 200]
  export:
    checkpoints: [every, best]
  saveback:
    format: jsonl
    converter: hooktrain_recipes.blocks.records.convert
    on_evaluation: true
