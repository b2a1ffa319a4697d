name: RMSprop
learning_rate: 0.001
rho: 0.9
momentum: 0.0
weight_decay: null
global_clipnorm: null
