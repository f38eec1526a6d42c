"""The update. All weights lie in one flat tensor and all gradients in another.

Summing gradients over ranks, their norm, clipping and the weight average are then one operation
each, and none of it makes the host wait for the device.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.config.run import OptimConfig
from frcnn.engine.muon import Muon, block_shape

ALIGNMENT = 64  # elements; fast kernels want aligned weights
FIRST_LOSS_SCALE = 2.0**12
LOSS_SCALE_GROWTH = 2 ** (1 / 2000)  # doubles over 2,000 good steps; an overflow halves it
OUTPUT_LAYERS = ("logits", "deltas")


class _Group(NamedTuple):
    """What some weights have in common."""

    factor: float  # of the rate
    decay: float
    block: tuple[int, int] | None  # their blocks' shape, if Muon updates them


class Optimiser:
    """Takes over the storage of `model`'s trainable weights, which must be on their device."""

    def __init__(self, model: nn.Module, config: OptimConfig, precision: str = "fp32") -> None:
        self.config = config
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self.offsets: dict[str, int] = {}
        spans, size = [], 0
        for group, names in _groups(model, config).items():
            start = size
            for name in names:
                self.offsets[name] = size
                size += -(-self.parameters[name].numel() // ALIGNMENT) * ALIGNMENT
            spans.append((slice(start, size), group))

        self.weights = next(iter(self.parameters.values())).new_zeros(size)
        self.gradients = torch.zeros_like(self.weights)
        gradients = self.by_name(self.gradients)
        for name, view in self.by_name(self.weights).items():
            parameter = self.parameters[name]
            parameter.data = view.copy_(parameter.data)
            parameter.grad = gradients[name]

        self.average = self.weights.clone() if config.ema else None
        scale_loss = precision == "fp16"
        self.loss_scale = self.weights.new_full((), FIRST_LOSS_SCALE) if scale_loss else None
        # Made here, as a fused SGD would leave its momentum unset if the first step were skipped.
        names = ["momentum_buffer"] if config.name == "sgd" else ["exp_avg", "exp_avg_sq"]
        self.moments = {name: torch.zeros_like(self.weights) for name in names}
        plain = [(span, group) for span, group in spans if not group.block]
        self.updates = self.weights.new_zeros(len(plain), dtype=torch.float32)
        self.fused = self._fused_optimiser(plain)
        dtype = torch.bfloat16 if precision == "bf16" else self.weights.dtype
        momentum = self.moments[names[0]]
        self.muons = {
            group: Muon(self._part(span), group.block, momentum[span], config.momentum, dtype)
            for span, group in spans
            if group.block
        }

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a flat tensor, each with the shape and memory layout of its parameter."""
        return {
            name: flat.as_strided(parameter.shape, parameter.stride(), self.offsets[name])
            for name, parameter in self.parameters.items()
        }

    def _part(self, span: slice) -> Tensor:
        weights = self.weights[span]
        weights.grad = self.gradients[span]
        return weights

    def _fused_optimiser(self, spans: list[tuple[slice, _Group]]) -> torch.optim.Optimizer:
        groups = [
            {"params": [self._part(span)], "factor": group.factor, "weight_decay": group.decay}
            for span, group in spans
        ]
        config = self.config
        fused = (
            torch.optim.SGD(groups, config.lr, config.momentum, fused=True)
            if config.name == "sgd"
            else torch.optim.AdamW(groups, config.lr, (config.momentum, 0.999), fused=True)
        )
        for group, (span, _), updates in zip(groups, spans, self.updates, strict=True):
            state = {name: moment[span] for name, moment in self.moments.items()}
            fused.state[group["params"][0]] = state | {"step": updates}  # type: ignore[index]
        return fused

    @torch.no_grad()
    def update(self, step: int, rate: float, sound: Tensor) -> tuple[Tensor, Tensor]:
        """Update unless `sound` is False or a gradient is not finite.

        Returns the gradient's norm and whether the update was made, both still on the device.
        """
        divisor = self.loss_scale
        norm = torch.dot(self.gradients, self.gradients).sqrt() / (
            1 if divisor is None else divisor
        )
        made = sound & norm.isfinite()
        if self.config.clip_norm:
            excess = (norm / self.config.clip_norm).clamp(min=1)
            divisor = excess if divisor is None else divisor * excess
        # Fused optimisers divide the gradients by grad_scale, and do nothing under found_inf.
        divisor, skipped = None if divisor is None else divisor.float(), (~made).float()
        self.fused.grad_scale, self.fused.found_inf = divisor, skipped  # type: ignore[attr-defined]
        for group in self.fused.param_groups:
            group["lr"] = rate * group["factor"]
        self.fused.step()
        for shared, muon in self.muons.items():
            muon.step(rate * shared.factor, shared.decay, divisor, skipped)

        if self.average is not None:
            # Early on, the average looks back over about a tenth of the steps so far.
            share = 1 - min(self.config.ema, (step + 1) / (step + 10))
            self.average.lerp_(self.weights, made.to(self.weights.dtype) * share)
        if self.loss_scale is not None:
            # A step that was unsound before any scaling says nothing about the scale.
            factor = torch.where(made, LOSS_SCALE_GROWTH, torch.where(sound, 0.5, 1.0))
            self.loss_scale.mul_(factor)
        return norm, made

    def state(self) -> dict[str, Tensor]:
        """Live views of all that a resumed run needs besides the weights."""
        flats = self.moments | ({} if self.average is None else {"average": self.average})
        state = {
            f"{kind}/{name}": view
            for kind, flat in flats.items()
            for name, view in self.by_name(flat).items()
        }
        state["updates"] = self.updates
        return state | ({} if self.loss_scale is None else {"loss_scale": self.loss_scale})


def _groups(model: nn.Module, config: OptimConfig) -> dict[_Group, list[str]]:
    """The names of the trainable weights, by how they are updated."""
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        layer = name.rpartition(".")[0]
        owner = model.get_submodule(layer)
        factor = config.backbone_lr_factor if name.startswith("backbone.") else 1.0
        if isinstance(owner, nn.Conv2d | nn.Linear) and name.endswith(".bias"):
            factor, decays = factor * config.bias_lr_factor, config.decay_biases
        else:
            decays = parameter.dim() > 1 or config.decay_norms
        hidden_matrix = name.endswith(".weight") and not layer.endswith(OUTPUT_LAYERS)
        # Blocks must follow each other with no padding in between.
        for_muon = config.name == "muon" and hidden_matrix and parameter.numel() % ALIGNMENT == 0
        block = block_shape(owner) if for_muon else None
        if parameter.requires_grad:
            groups[_Group(factor, config.weight_decay if decays else 0.0, block)].append(name)
    return groups
