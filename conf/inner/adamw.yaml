name: AdamW
learning_rate: 0.001
beta_1: 0.9
beta_2: 0.999
weight_decay: 0.004
global_clipnorm: null
