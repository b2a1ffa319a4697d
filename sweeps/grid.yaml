# Every algorithm below with three seeds: wandb sweep sweeps/grid.yaml
# Parameters have the flat, dotted names of the command line. For no value, write "null" in quotes.
name: algorithms
project: shoal
program: shoal
command: ["${env}", "${interpreter}", "-m", "${program}", "train", "${args_no_hyphens}"]
method: grid
metric:
  name: test_accuracy
  goal: maximize
parameters:
  optimizer:
    values: [sync_sgd, sma, diloco]
  seed:
    values: [0, 1, 2]
  train.epochs:
    value: 5
