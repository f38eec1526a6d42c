"""The layers that the detector is made of."""

from torch import Tensor, nn

from frcnn.models.norms import Norm
from frcnn.ops.convolution import conv2d, linear


class Conv(nn.Conv2d):
    """A convolution that can absorb the frozen normalisation after it."""

    # A tuple keeps the norm from being registered here as well, which would save it twice.
    _absorbed: tuple[Norm, ...] = ()

    def absorb(self, norm: Norm) -> None:
        """Scale the weights in place of the far larger output."""
        self._absorbed = (norm,)
        norm.folded = True

    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        for norm in self._absorbed:
            scale, shift = norm.affine(norm.running_mean, norm.running_var)
            weight = weight * scale[:, None, None, None]
            bias = shift if bias is None else bias * scale + shift
        geometry = self.stride, self.padding, self.dilation, self.groups
        return conv2d(input, weight, bias, *geometry, relu=relu)  # type: ignore[arg-type]


class Linear(nn.Linear):
    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        return linear(input, self.weight, self.bias, relu)


class ConvNorm(nn.Module):
    """A convolution that keeps the map's size, and its normalisation, if any."""

    def __init__(self, in_channels: int, channels: int, kernel: int, norm: str) -> None:
        super().__init__()
        self.conv = Conv(in_channels, channels, kernel, padding=kernel // 2, bias=norm == "none")
        self.norm = nn.Identity() if norm == "none" else Norm(norm, channels)
        if isinstance(self.norm, Norm) and norm == "frozen":
            self.conv.absorb(self.norm)
        if self.conv.bias is not None:
            nn.init.zeros_(self.conv.bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(self.conv(features))


def start_small(layer: nn.Conv2d | nn.Linear, deviation: float) -> None:
    """Outputs that start near zero leave boxes where they are, and all classes equally likely."""
    nn.init.normal_(layer.weight, std=deviation)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
