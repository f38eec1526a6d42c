"""Muon (Jordan et al., 2024): a matrix's update is its momentum with all singular values near 1.

A few directions dominate a layer's gradient. Evening them out lets the others learn as well.
"""

import math

import torch
from torch import Tensor, nn

MOST_ROWS = 128  # a taller matrix is taken in blocks, as the cost grows with their height
UPDATE_RMS = 0.7  # a weight's typical step, in units of the rate; AdamW takes about 0.2
_ODD_QUINTIC = 3.4445, -4.775, 2.0315  # steep at 0, and between 0.68 and 1.21 from there on
_MARGIN = 1.05  # the quintic runs away above 1.26, which rounding must not reach


def block_shape(layer: nn.Module) -> tuple[int, int] | None:
    """The blocks that a layer's weight is taken in, or None if it is not one matrix."""
    if not isinstance(layer, nn.Conv2d | nn.Linear) or getattr(layer, "groups", 1) > 1:
        return None
    rows = len(layer.weight)
    height = max(count for count in range(1, MOST_ROWS + 1) if rows % count == 0)
    return height, layer.weight.numel() // rows


def orthogonalised(blocks: Tensor) -> Tensor:
    """Blocks [N, rows, columns] with the same singular vectors, after four Newton-Schulz steps.

    Two steps at a time are worked out on the small Gram matrix. More would be unstable in bf16.
    """
    gram = blocks @ blocks.mT
    # The root of the Gram matrix's norm bounds the largest singular value closely.
    bound = torch.linalg.matrix_norm(gram.float(), keepdim=True).clamp(min=1e-16)
    blocks = _two_steps(gram, bound * _MARGIN) @ blocks
    return _two_steps(blocks @ blocks.mT, torch.full_like(bound, _MARGIN**2)) @ blocks


def _two_steps(gram: Tensor, bound: Tensor) -> Tensor:
    """The matrix that divides blocks by the root of `bound`, and then applies the quintic twice."""
    gram = (gram / bound).to(gram.dtype)
    first = _factor(gram)
    return (_factor(first @ gram @ first) @ first).mul_(bound.rsqrt())


def _factor(gram: Tensor) -> Tensor:
    linear, cubic, quintic = _ODD_QUINTIC
    factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    return factor


class Muon:
    """For flat `weights` that have a `grad`, and consist of blocks of one shape."""

    def __init__(
        self,
        weights: Tensor,
        shape: tuple[int, int],
        momentum: Tensor,
        beta: float,
        dtype: torch.dtype,
    ) -> None:
        self.weights, self.shape, self.dtype = weights, shape, dtype
        # One step of fused SGD from zero gives the direction, and can be skipped on the device.
        self.direction = torch.zeros_like(weights)
        self.direction.grad = weights.grad
        self.fused = torch.optim.SGD([self.direction], 1.0, beta, nesterov=beta > 0, fused=True)
        self.fused.state[self.direction] = {"momentum_buffer": momentum}

    def step(self, rate: float, decay: float, divisor: Tensor | None, skipped: Tensor) -> None:
        self.fused.grad_scale, self.fused.found_inf = divisor, skipped  # type: ignore[attr-defined]
        self.direction.zero_()
        self.fused.step()
        update = orthogonalised(self.direction.view(-1, *self.shape).to(self.dtype))
        self.weights.mul_(1 - rate * decay * (1 - skipped))
        size = UPDATE_RMS * math.sqrt(max(self.shape))
        self.weights.add_(self.direction.copy_(update.flatten()), alpha=rate * size)
