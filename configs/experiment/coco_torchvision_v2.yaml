# @package _global_
# torchvision's fasterrcnn_resnet50_fpn_v2: from scratch, with large-scale jitter.
defaults:
  - override /data: coco
  - override /model: resnet50_fpn_v2

fit: false
augment:
  long_side: 1024
  short_sides: [1024]
  scale_range: [0.1, 2.0]
  crop: [1024, 1024]
model:
  backbone: {pretrained: false, norm: sync, frozen_stride: 0}
  neck: {norm: sync}
  anchors: {grid: torchvision}
  rpn: {train_top_n: 2000}
  roi: {aligned: false, norm: sync}
optim:
  lr: 0.1
  weight_decay: 4.0e-5
  decay_norms: true
  warmup_steps: 1000
  drops: [0.88, 0.96]  # epochs 352 and 384
train: {batch_size: 64, epochs: 400, keep: last}
