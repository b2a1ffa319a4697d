# The options of optimizer, topology, dataset, model and policy come from the plugins' constructors.
defaults:
  - _self_
  - optimizer: sync_sgd
  - topology: auto
  - dataset: mnist_sample
  - model: cnn
  - inner: adam
  - network: null
  - policy: none # several are joined by +, and their options are then policy.NAME.OPTION
  - experiment: null
  - override hydra/job_logging: none

workers: ${default_workers:${hosts},${hostfile}} # 2, or the hosts' slots, or as many as mpiexec started
max_workers: null # processes to start, with the spares for a policy that resizes
hosts: null # to reach by ssh, with their slots: a:4,b:4
hostfile: null
interface: null # between the hosts, such as eth0
restarts: 0 # times to go on from the last checkpoint after a failure
seed: 0
timeout: 1800 # seconds that a worker waits for another before the job fails
resume: null # a run folder, to continue in place with its own settings

mesh:
  model: 1 # workers that share the split layers of one copy of the model, as in model=parallel_mlp

train:
  epochs: null # 10, unless steps is set; with both, whichever ends first
  steps: null # updates
  batch_size: null # for each copy of the model: 32, unless global_batch_size is set
  global_batch_size: null
  accumulate: 1 # batches in one update
  jit_compile: false
  precision: float32 # or float16 (with loss scaling), bfloat16; the weights stay float32
  log_every: 10 # updates
  evaluate_every: null # updates; the end of each epoch is evaluated too
  predict: 0 # test examples to classify with the saved model, into predictions.csv

schedule: # of inner.learning_rate
  scale: none # or linear, sqrt: by the examples in an update over base_batch_size
  base_batch_size: null # one worker's examples in an update, which scales by the number of workers
  warmup: 0 # updates
  decay: none # or cosine, linear, step
  steps: null # cosine, linear: the update at which the decay ends; by default the run's end
  final: 0.0 # cosine, linear: the share of the rate that is left then
  milestones: [] # step: the updates after which the rate is multiplied by factor
  factor: 0.1

checkpoint: # one is also written at the end, and on SIGTERM or Ctrl-C
  enabled: true
  every: null # updates
  minutes: 10 # at most this long after the last one; null: never by the clock
  grace: 60 # seconds that a stopped job has to save, before it is killed

sharding: # by default all workers draw on all examples
  alpha: null # label skew: each class is divided among the shards by a Dirichlet draw; less is more
  size_ratio: 1 # the largest shard's size over the smallest's
  shards: null # as many as there are workers at the start, if alpha or size_ratio is set

network: # emulated, on one host: network=lan, network=wan, or your own; see docs/networks.md
  latency: 0ms # one way
  bandwidth: null # of each host, in each direction, such as 100Mbit
  jitter: 0ms
  hosts: null # the number of virtual hosts, or each rank's; by default one for each worker
  links: [] # that differ, such as [{hosts: [0, 1], bandwidth: 5Mbit, after_step: 100}]
  slow:
    workers: random # one that is drawn for each period, or a rank, or a list of ranks
    factor: 1 # on its time between two communications
    delay: 0ms # before each communication
    period: 1s
    probability: 1 # of being slow in a period

measure:
  gradients_every: 1 # updates between measurements of gradient variance and noise scale; null: never
  extra_mean: false # take a mean for them alone, where the algorithm takes none; its bytes count
  timeline: false # write timeline.json, for https://ui.perfetto.dev

wandb:
  mode: auto # or online, offline, disabled; auto is WANDB_MODE, else online in a sweep, else offline
  project: null # WANDB_PROJECT, else shoal
  entity: null
  name: null # with -m, the values swept
  group: null # with -m, the sweep's folder
  tags: []
  timeout: 60 # seconds for an online run to start, and to finish; after that it is kept offline

tensorboard: false # write the metrics for TensorBoard too; needs shoal[tensorboard]

hydra:
  job:
    name: shoal train
  help:
    template: |
      usage: shoal train [-m] [--cfg job] [KEY=VALUE ...]

        shoal train optimizer=sma optimizer.alpha=0.2 workers=4 train.epochs=5
        shoal train -m optimizer=sync_sgd,sma seed=0,1,2   one job for each combination
        shoal train resume=FOLDER                          continue a run
        shoal train --cfg job                              print every setting, and do not train

      Choose with GROUP=NAME:

      $APP_CONFIG_GROUPS
      `shoal list` shows each plugin's options, and --hydra-help shows Hydra's other flags.
  hydra_logging:
    formatters:
      simple:
        format: "\n%(message)s" # the lines that announce a sweep's jobs
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
