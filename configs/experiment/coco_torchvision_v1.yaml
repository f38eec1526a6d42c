# @package _global_
# torchvision's fasterrcnn_resnet50_fpn, as its reference scripts train it.
defaults:
  - override /data: coco
  - override /model: resnet50_fpn

fit: false
model:
  anchors: {grid: torchvision}
  rpn: {train_top_n: 2000}
  roi: {aligned: false}
optim:
  lr: 0.02
  decay_norms: true
  warmup_steps: 1000
  drops: [0.61538462, 0.84615385]  # epochs 16 and 22
train: {batch_size: 16, epochs: 26, keep: last}
