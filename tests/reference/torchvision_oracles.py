"""torchvision's detectors with random weights, made ready to be compared with."""

import torch
from torch import nn
from torchvision import models
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FrozenBatchNorm2d


def narrow_faster_rcnn(resnet="resnet18", v2=False, outputs=5, **options):
    """A FasterRCNN with 16 channels in its pyramid. v1's norms are frozen, and v2's live."""
    torch.manual_seed(0)
    body = models.get_model(resnet, norm_layer=nn.BatchNorm2d if v2 else FrozenBatchNorm2d)
    layers = {f"layer{level + 1}": str(level) for level in range(4)}
    widths = [body.inplanes >> shift for shift in (3, 2, 1, 0)]
    norm = nn.BatchNorm2d if v2 else None
    return FasterRCNN(
        BackboneWithFPN(body, layers, widths, 16, norm_layer=norm),
        rpn_head=RPNHead(16, 3, conv_depth=2 if v2 else 1),
        box_head=FastRCNNConvFCHead((16, 7, 7), [16] * 4, [32], norm)
        if v2
        else TwoMLPHead(784, 32),
        box_predictor=FastRCNNPredictor(32, outputs),
        **options,
    )


def without_resizing(model):
    model.transform.resize = lambda image, target=None: (image, target)
    return model


@torch.no_grad()
def calibrate(model, pictures):
    """Set each layer's scale from its input, so that scores spread out and boxes move."""

    def standardise(norm, inputs):
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.copy_(inputs[0].var((0, 2, 3)) + 0.1)
        norm.weight.uniform_(0.5, 1.0)
        norm.bias.normal_(0, 0.2)
        if norm in branch_ends:
            norm.weight.mul_(0.1)

    def spread(deviation):
        def hook(layer, inputs):
            layer.weight.normal_()
            layer.bias.zero_()
            outputs = layer.forward(inputs[0]).transpose(0, 1).flatten(1)
            factor = deviation / outputs.std(1).mean()
            layer.weight.mul_(factor)
            layer.bias.copy_(-factor * outputs.mean(1))
            hooks.pop(layer).remove()  # the first level alone

        return hook

    # Trained residual branches are small. At full scale, 16 of them amplify rounding until
    # torchvision's float32 scores differ from its own float64 ones by 3e-4.
    branch_ends = {layer for name, layer in model.named_modules() if name.endswith("bn3")}
    head, predictor = model.rpn.head, model.roi_heads.box_predictor
    spreads = {
        head.cls_logits: 2,
        head.bbox_pred: 0.2,
        predictor.cls_score: 1.5,
        predictor.bbox_pred: 1,
    }
    hooks = {layer: layer.register_forward_pre_hook(spread(by)) for layer, by in spreads.items()}
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | FrozenBatchNorm2d):
            hooks[layer] = layer.register_forward_pre_hook(standardise)
    model.eval()(pictures)
    for hook in hooks.values():
        hook.remove()
    return model


def float_pictures(images, dtype=torch.float32):
    return [
        pixels[:, :height, :width].to(dtype) / 255
        for pixels, (height, width) in zip(images.pixels, images.sizes.tolist(), strict=True)
    ]
