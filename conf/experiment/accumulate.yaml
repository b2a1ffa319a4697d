# @package _global_
# Two workers on a ring, each adding up two batches of its own shard for one update. The model is
# evaluated as it trains, and the saved model then predicts classes and probabilities.
defaults:
  - override /optimizer: sync_sgd
  - override /topology: ring
  - override /model: cnn
  - override /inner: adam

train:
  accumulate: 2
  evaluate_every: 100
  predict: 100
