backbone: {name: resnet18.tv_in1k, strides: [4, 8, 16, 32]}
neck: {kind: fpn, channels: 256}
roi: {head: mlp, width: 1024}
