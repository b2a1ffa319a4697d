# A search for the best settings of one algorithm: wandb sweep sweeps/bayes.yaml
# Parameters have the flat, dotted names of the command line. For no value, write "null" in quotes.
name: tune-sma
project: shoal
program: shoal
command: ["${env}", "${interpreter}", "-m", "${program}", "train", "${args_no_hyphens}"]
method: bayes
run_cap: 20
metric:
  name: test_accuracy
  goal: maximize
parameters:
  optimizer:
    value: sma
  optimizer.alpha:
    distribution: uniform
    min: 0.02
    max: 0.5
  inner.learning_rate:
    distribution: log_uniform_values
    min: 1.0e-5
    max: 1.0e-2
  train.batch_size:
    values: [16, 32, 64]
  train.epochs:
    value: 5
