name: muon
lr: 1.0e-3
weight_decay: 0.05
decay_biases: false
schedule: cosine
