# One map of stride 16, with the ResNet's last stage as the box head.
input: {short_side: 800, long_side: 1333}
backbone: {name: resnet50.tv_in1k, strides: [16]}
neck: {kind: none}
anchors:
  sizes: [[32, 64, 128, 256, 512]]
rpn: {train_pre_nms: 12000, train_top_n: 2000, test_pre_nms: 6000}
roi: {head: backbone, pool_size: 14, pool_samples: 0}
