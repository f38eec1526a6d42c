name: muon
lr: 2.0e-4
weight_decay: 0.05
decay_biases: false
schedule: cosine
