# @package _global_
# Detectron2's R50-C4 for VOC.
defaults:
  - override /data: voc0712
  - override /model: resnet50_c4

fit: false
augment:
  short_sides: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
model:
  rpn: {smooth_l1_beta: 0, min_size: 0}
  roi: {smooth_l1_beta: 0}
optim:
  lr: 0.02
  warmup_steps: 100
  drops: [0.6666667, 0.8888889]  # steps 12,000 and 16,000
train: {batch_size: 16, steps: 18000, keep: last}
