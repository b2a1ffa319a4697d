# @package _global_
# Three algorithms that save communication, against sync_sgd, between three distant sites:
#   shoal train -m experiment=wan hydra.sweep.dir=wan && shoal compare wan --target 0.85
defaults:
  - override /network: wan
  - override /model: cnn
  - override /dataset: mnist_sample

workers: 3

train:
  steps: 60
  evaluate_every: 10

hydra:
  sweeper:
    params:
      seed: 0,1,2
      optimizer: sync_sgd,gossip,powersgd,diloco
