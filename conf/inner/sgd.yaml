name: SGD
learning_rate: 0.1
momentum: 0.0
nesterov: false
weight_decay: null
global_clipnorm: null
