name: sgd
momentum: 0.9
weight_decay: 1.0e-4
schedule: step
