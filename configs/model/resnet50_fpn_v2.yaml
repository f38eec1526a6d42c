# torchvision's v2 heads.
backbone: {name: resnet50.tv_in1k, strides: [4, 8, 16, 32]}
neck: {kind: fpn, channels: 256, norm: live}
rpn: {convs: 2}
roi: {head: mlp, convs: 4, norm: live, layers: 1, width: 1024}
