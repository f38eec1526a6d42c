"""From pooled features [R, C, size, size] to class logits and box deltas."""

from torch import Tensor, nn

from frcnn.config.model import BackboneConfig, RoiConfig
from frcnn.errors import UserError
from frcnn.models.adaptation import adapt_layers
from frcnn.models.backbone import create_network
from frcnn.models.layers import ConvNorm, Linear, start_small
from frcnn.models.norms import Norm
from frcnn.ops.boxes import precise, without_autocast
from frcnn.ops.sampling import uniform_noise

DROPOUT_STREAM = 100


class MlpTrunk(nn.Module):
    """Optional convolutions, then fully connected layers that read rows, columns, channels."""

    def __init__(self, config: RoiConfig, channels: int) -> None:
        super().__init__()
        self.dropout = config.dropout
        blocks = [ConvNorm(channels, channels, 3, config.norm) for _ in range(config.convs)]
        for block in blocks:
            nn.init.kaiming_normal_(block.conv.weight, mode="fan_out", nonlinearity="relu")
        self.convs = nn.ModuleList(blocks)
        widths = [channels * config.pool_size**2] + [config.width] * config.layers
        self.layers = nn.ModuleList(Linear(inputs, config.width) for inputs in widths[:-1])
        self.width = widths[-1]

    def forward(self, pooled: Tensor, seeds: Tensor | None) -> Tensor:
        for block in self.convs:
            pooled = block(pooled).relu_()
        hidden = pooled.permute(0, 2, 3, 1).flatten(1)
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, relu=True)
            if self.training and self.dropout and seeds is not None:
                noise = uniform_noise(seeds, DROPOUT_STREAM + number, hidden.numel() // len(seeds))
                hidden = hidden * (noise.view_as(hidden) >= self.dropout) / (1 - self.dropout)
        return hidden


class LastStageTrunk(nn.Module):
    """A ResNet's last stage, res5, averaged over the box."""

    def __init__(self, stage: nn.Module, width: int) -> None:
        super().__init__()
        self.stage = stage
        self.width = width

    def forward(self, pooled: Tensor, seeds: Tensor | None) -> Tensor:
        return self.stage(pooled).mean((2, 3))


def _backbone_trunk(
    config: RoiConfig, backbone: BackboneConfig, channels: int, pretrained: bool
) -> MlpTrunk | LastStageTrunk:
    """The layers of the ImageNet network that come after its stride-16 map."""
    if backbone.name.startswith("vgg"):
        trunk = MlpTrunk(config, channels)
        if (channels, config.pool_size, config.width, config.layers) != (512, 7, 4096, 2):
            raise UserError("VGG's fc6 and fc7 need model.roi.pool_size=7, width=4096, layers=2.")
        if pretrained:
            source = create_network(backbone.name, True).pre_logits
            for layer, conv in zip(trunk.layers, (source.fc1, source.fc2), strict=True):
                weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
                layer.load_state_dict({"weight": weight, "bias": conv.bias})
        return trunk
    network = create_network(backbone.name, pretrained)
    if not hasattr(network, "layer4") or network.feature_info[-2]["num_chs"] != channels:
        raise UserError(
            "model.roi.head=backbone needs a VGG or ResNet with model.backbone.strides=[16] and "
            "model.neck.kind=none. Otherwise use model.roi.head=mlp."
        )
    adapt_layers(network.layer4, backbone, (channels, 4, 4))
    return LastStageTrunk(network.layer4, network.num_features)


class BoxHead(nn.Module):
    def __init__(
        self,
        config: RoiConfig,
        backbone: BackboneConfig,
        channels: int,
        classes: int,
        pretrained: bool,
    ) -> None:
        super().__init__()
        self.trunk = (
            MlpTrunk(config, channels)
            if config.head == "mlp"
            else _backbone_trunk(config, backbone, channels, pretrained)
        )
        self.logits = Linear(self.trunk.width, classes + 1)
        self.deltas = Linear(self.trunk.width, 4 * (classes if config.class_specific_boxes else 1))
        start_small(self.logits, 0.01)
        start_small(self.deltas, 0.001)

    def forward(self, pooled: Tensor, valid: Tensor, seeds: Tensor | None) -> tuple[Tensor, Tensor]:
        """Logits [B, S, classes + 1], background first, and deltas [B, S, classes or 1, 4]."""
        self._count_rows(valid.flatten())
        hidden = self.trunk(pooled, seeds)
        self._count_rows(None)
        with without_autocast(hidden):  # scores rank the detections, so they stay in float32
            logits, deltas = self.logits(precise(hidden)), self.deltas(precise(hidden))
        return logits.view(*valid.shape, -1), deltas.view(*valid.shape, -1, 4)

    def _count_rows(self, valid: Tensor | None) -> None:
        """Keep empty slots out of the batch statistics."""
        for module in self.trunk.modules():
            if isinstance(module, Norm) and module.training and module.kind in ("live", "sync"):
                module.valid_rows = valid
