# @package _global_
# py-faster-rcnn's VGG16, trained jointly.
defaults:
  - override /data: voc07
  - override /model: vgg16

fit: false
model:
  input: {short_side: 600, long_side: 1000}
  rpn: {min_size: 16}
  roi: {smooth_l1_beta: 1}
  test: {nms_iou: 0.3}
optim:
  lr: 0.001
  bias_lr_factor: 2
  weight_decay: 5.0e-4
  decay_biases: false
  warmup_steps: 0
  drops: [0.7142857]  # step 50,000
train: {batch_size: 2, steps: 70000, keep: last}
