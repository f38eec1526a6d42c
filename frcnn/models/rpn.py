"""The region proposal network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.model import RpnConfig
from frcnn.models.anchor_grid import Anchors
from frcnn.models.layers import Conv, start_small
from frcnn.models.targets import TargetLayer, weighted_sum
from frcnn.ops.anchors import inside_image
from frcnn.ops.boxes import precise, without_autocast
from frcnn.ops.convolution import conv2d
from frcnn.ops.feature_table import FeatureTable
from frcnn.ops.sampling import uniform_noise
from frcnn.structures import GroundTruth, Match, Targets

NOISE_STREAM = 0


class RegionProposalNetwork(nn.Module):
    """Gives each anchor a logit for "an object is here" and four deltas towards that object."""

    def __init__(self, config: RpnConfig, channels: int, anchors_per_cell: int) -> None:
        super().__init__()
        self.config = config
        self.anchors_per_cell = anchors_per_cell
        self.target_layer = TargetLayer(config, "model.rpn")
        self.convs = nn.ModuleList(
            Conv(channels, channels, 3, padding=1) for _ in range(config.convs)
        )
        self.logits = Conv(channels, anchors_per_cell, 1)
        self.deltas = Conv(channels, 4 * anchors_per_cell, 1)
        for layer in self.modules():
            if isinstance(layer, Conv):
                start_small(layer, 0.01)

    @torch.no_grad()
    def everywhere(self, table: FeatureTable) -> tuple[Tensor, Tensor]:
        """Logits [B, N] and deltas [B, N, 4] of all anchors. Proposals need no gradients."""
        outputs = []
        for hidden in map(Tensor.detach, table.maps()):  # a view would still ask for gradients
            for conv in self.convs:
                hidden = conv(hidden, relu=True)
            outputs.append(self._predict(hidden))
        logits, deltas = zip(*outputs, strict=True)
        return torch.cat(logits, 1), torch.cat(deltas, 1)

    def at_anchors(self, table: FeatureTable, index: Tensor) -> tuple[Tensor, Tensor]:
        """The same values at anchors `index` [B, S] alone, with gradients.

        The loss touches a few hundred of perhaps 200,000 anchors, so running the head on their
        patches spares nearly all of its backward pass.
        """
        hidden, on_map = table.patches(index // self.anchors_per_cell, 2 * len(self.convs) + 1)
        for conv in self.convs:
            # The dense head sees zeros beyond the map's edge, after every layer.
            on_map = on_map[:, :, 1:-1, 1:-1]
            hidden = conv2d(hidden, conv.weight, conv.bias, relu=True) * on_map  # type: ignore[arg-type]
        logits, deltas = self._predict(hidden)
        in_cell = (index % self.anchors_per_cell).view(-1, 1)
        logits = logits.gather(1, in_cell).view_as(index)
        return logits, deltas.gather(1, in_cell[..., None].expand(-1, 1, 4)).view(*index.shape, 4)

    def _predict(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        with without_autocast(hidden):  # in bf16, thousands of anchors would share each score
            logits = self.logits(precise(hidden)).permute(0, 2, 3, 1).flatten(1)
        deltas = self.deltas(hidden).permute(0, 2, 3, 1).reshape(hidden.shape[0], -1, 4)
        return logits, deltas

    def usable_anchors(self, anchors: Anchors, sizes: Tensor) -> Tensor:
        """[B, N] the inside filter: anchors that take part in labelling."""
        margin = self.config.border_margin
        if margin is None:
            return anchors.on_picture
        return anchors.on_picture & inside_image(anchors.boxes, sizes, margin)

    def targets(
        self, anchors: Anchors, sizes: Tensor, truth: GroundTruth, seeds: Tensor
    ) -> tuple[Match, Targets]:
        boxes = anchors.boxes.expand(len(sizes), -1, -1)
        match = self.target_layer.label(boxes, self.usable_anchors(anchors, sizes), truth)
        noise = uniform_noise(seeds, NOISE_STREAM, boxes.shape[1])
        return match, self.target_layer.sample(boxes, match, truth, noise)

    def losses(self, table: FeatureTable, targets: Targets) -> dict[str, Tensor]:
        """[B] each: cross-entropy over the sample, and the box loss of its positives."""
        logits, deltas = self.at_anchors(table, targets.index)
        is_object = (targets.labels > 0).to(logits.dtype)
        cross_entropy = F.binary_cross_entropy_with_logits(logits, is_object, reduction="none")
        return {
            "rpn_class": weighted_sum(cross_entropy, targets),
            "rpn_box": self.target_layer.box_loss(deltas, targets),
        }
