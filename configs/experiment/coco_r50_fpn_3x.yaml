# @package _global_
# Detectron2's R50-FPN, 3x schedule.
defaults:
  - coco_r50_fpn_1x

optim:
  drops: [0.7777778, 0.9259259]  # steps 210,000 and 250,000
train: {steps: 270000}
