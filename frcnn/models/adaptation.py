"""Swapping a classifier's layers for the detector's own, under the same names."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from frcnn.config.model import BackboneConfig
from frcnn.models.layers import Conv
from frcnn.models.norms import Norm

_SMALL_SCALE = 0.25


def adapt_layers(network: nn.Module, config: BackboneConfig, trial_shape: Sequence[int]) -> None:
    """Apply the `norm` setting, and fold each frozen norm into the convolution that feeds it.

    A trial pass on zeros [C, H, W] shows which those are.
    """
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, _as_norm(child, config))
            elif isinstance(child, DropPath):
                setattr(parent, name, nn.Identity())  # its draws would depend on the batch's split
            elif type(child) is nn.Conv2d and _pads_with_zeros(child):
                child.__class__ = Conv  # the same state, with a faster forward
    if not next(network.parameters()).is_meta:  # there it is built for its shapes alone
        for conv, norm in _foldable_pairs(network, trial_shape):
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
    if kind == "frozen":
        # Untrained residual branches end in a scale of 0. Frozen there, they would never learn.
        norm.weight.copy_(torch.where(norm.weight.any(), norm.weight, _SMALL_SCALE))
    return norm


class _Trial(TorchFunctionMode):
    """Watches where the output of each convolution goes."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[int, tuple[Conv, Tensor]] = {}  # holding a tensor keeps its id unique
        self.uses: Counter[int] = Counter()  # of tensors and modules, by id
        self.pairs: list[tuple[Conv, Tensor, Norm]] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: Any = None
    ) -> Any:
        self.count([*args, *(kwargs or {}).values()])
        return func(*args, **(kwargs or {}))

    def count(self, values: Any) -> None:
        if isinstance(values, list | tuple):
            for value in values:
                self.count(value)
        elif id(values) in self.outputs:
            self.uses[id(values)] += 1

    def after_conv(self, conv: Conv, inputs: Any, output: Tensor) -> None:
        self.uses[id(conv)] += 1
        self.outputs[id(output)] = conv, output

    def before_norm(self, norm: Norm, inputs: tuple[Tensor]) -> Tensor:
        self.uses[id(norm)] += 1
        if id(inputs[0]) in self.outputs:
            self.pairs.append((*self.outputs[id(inputs[0])], norm))
        return inputs[0].clone()  # so the norm counts as one use


def _foldable_pairs(network: nn.Module, shape: Sequence[int]) -> list[tuple[Conv, Norm]]:
    """Frozen norms that get a convolution's output, where no shortcut or tap reads it too."""
    trial, hooks = _Trial(), []
    for module in network.modules():
        if isinstance(module, Conv):
            hooks.append(module.register_forward_hook(trial.after_conv))
        elif isinstance(module, Norm) and module.kind == "frozen":
            hooks.append(module.register_forward_pre_hook(trial.before_norm))
    with torch.no_grad(), trial:
        trial.count(network.eval()(torch.zeros(1, *shape)))
    network.train()
    for hook in hooks:
        hook.remove()
    return [
        (conv, norm)
        for conv, output, norm in trial.pairs
        if all(trial.uses[id(part)] == 1 for part in (conv, output, norm))
    ]
