# @package _global_
# Detectron2's R50-FPN, 1x schedule.
defaults:
  - override /data: coco
  - override /model: resnet50_fpn

fit: false
augment:
  short_sides: [640, 672, 704, 736, 768, 800]
model:
  rpn: {smooth_l1_beta: 0, min_size: 0}
  roi: {smooth_l1_beta: 0, pool_samples: 0}
optim:
  lr: 0.02
  warmup_steps: 1000
  drops: [0.6666667, 0.8888889]  # steps 60,000 and 80,000
train: {batch_size: 16, steps: 90000, keep: last}
