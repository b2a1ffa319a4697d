# @package _global_
# Three algorithms that save communication, against sync_sgd, between three distant sites:
#   shoal train -m experiment=wan hydra.sweep.dir=wan && shoal compare wan --target 0.75
defaults:
  - override /network: wan
  - override /model: cnn
  - override /dataset: mnist_sample

workers: 3

train:
  steps: 50
  evaluate_every: 10

checkpoint:
  enabled: false

hydra:
  sweeper:
    params:
      seed: 0,1,2
      optimizer: sync_sgd,gossip,powersgd,short/diloco
