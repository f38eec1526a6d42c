# @package _global_
# The 1x recipe with the changes that MMDetection found to gain most: better ImageNet weights
# under AdamW, and a cascade.
defaults:
  - override /data: coco
  - override /model: cascade_resnet50_fpn

fit: false
augment:
  short_sides: [640, 672, 704, 736, 768, 800]
model:
  backbone: {name: resnet50.a1_in1k}
  rpn: {box_loss: l1, train_top_n: 2000}
  roi: {box_loss: l1}
  test: {nms: soft}
optim:
  name: adamw
  lr: 2.0e-4
  weight_decay: 0.05
  warmup_steps: 1000
  drops: [0.6666667, 0.8888889]  # steps 60,000 and 80,000
train: {batch_size: 16, steps: 90000, keep: last}
