# The options of optimizer, topology, dataset and model come from the plugins' constructors.
defaults:
  - _self_
  - optimizer: sync_sgd
  - topology: auto
  - dataset: mnist_sample
  - model: cnn
  - inner: adam
  - experiment: null
  - override hydra/job_logging: none

workers: 2
seed: 0
timeout: 1800 # seconds that a worker waits for another before the job fails

train:
  epochs: null # 10, unless steps is set; with both, whichever ends first
  steps: null # updates
  batch_size: null # for each worker: 32, unless global_batch_size is set
  global_batch_size: null
  accumulate: 1 # batches in one update
  jit_compile: false
  log_every: 10 # updates
  evaluate_every: null # updates; the end of each epoch is evaluated too
  predict: 0 # test examples to classify with the saved model, into predictions.csv

measure:
  gradients_every: 1 # updates between measurements of gradient variance and noise scale; null: never
  extra_mean: false # take a mean for them alone, where the algorithm takes none; its bytes count
  timeline: false # write timeline.json, for https://ui.perfetto.dev

wandb:
  mode: auto # or online, offline, disabled; auto is WANDB_MODE, else online in a sweep, else offline
  project: null # WANDB_PROJECT, else shoal
  entity: null
  name: null
  group: null
  tags: []

hydra:
  job:
    name: shoal train
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
