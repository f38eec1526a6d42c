"""Swapping a classifier's layers for the detector's own, under the same names."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from frcnn.config.model import BackboneConfig
from frcnn.models.layers import Conv
from frcnn.models.norms import Norm


def adapt_layers(network: nn.Module, config: BackboneConfig, in_channels: int) -> None:
    """Apply the `norm` setting, and fold each frozen norm into the convolution that feeds it."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, _as_norm(child, config))
            elif type(child) is nn.Conv2d and _pads_with_zeros(child):
                child.__class__ = Conv  # the same state, with a faster forward
    for conv, norm in _foldable_pairs(network, in_channels):
        conv.absorb(norm)


def _pads_with_zeros(conv: nn.Conv2d) -> bool:
    return conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def _as_norm(layer: nn.BatchNorm2d, config: BackboneConfig) -> Norm:
    in_frozen_stage = layer.affine and not layer.weight.requires_grad
    kind = "frozen" if in_frozen_stage else config.norm
    eps = layer.eps if config.norm_eps is None else config.norm_eps
    norm = Norm(kind, layer.num_features, eps)
    norm.load_state_dict(layer.state_dict(), strict=False)
    norm.activation = getattr(layer, "act", norm.activation)
    return norm


def _foldable_pairs(network: nn.Module, in_channels: int) -> list[tuple[Conv, Norm]]:
    """Neighbours where a trial pass shows that the norm gets the convolution's very output."""
    neighbours = [
        (conv, norm)
        for parent in network.modules()
        for conv, norm in pairwise(parent.children())
        if isinstance(conv, Conv) and isinstance(norm, Norm) and norm.kind == "frozen"
    ]
    if not neighbours or neighbours[0][0].weight.is_meta:  # built for its shapes alone
        return []
    seen: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen[module] = inputs[0] if isinstance(module, Norm) else output

    hooks = [module.register_forward_hook(record) for pair in neighbours for module in pair]
    side = 64 if in_channels == 3 else 4
    with torch.no_grad():
        network.eval()(torch.zeros(1, in_channels, side, side))
    network.train()
    for hook in hooks:
        hook.remove()
    return [
        (conv, norm) for conv, norm in neighbours if conv in seen and seen[conv] is seen.get(norm)
    ]
