# The model of the Faster R-CNN paper.
input: {short_side: 600, long_side: 1000, canvas_multiple: 1}
backbone: {name: vgg16.tv_in1k, strides: [16], frozen_stride: 2}
neck: {kind: none}
anchors:
  sizes: [[128, 256, 512]]
rpn: {border_margin: 0, train_pre_nms: 12000, train_top_n: 2000, test_pre_nms: 6000, test_top_n: 300}
roi: {pooler: pool, pool_size: 7, head: backbone, layers: 2, width: 4096, dropout: 0.5, samples: 128}
