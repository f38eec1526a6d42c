"""Dynamic R-CNN (Zhang et al., 2020): demands rise as the proposals improve."""

import torch
from torch import Tensor, nn

from frcnn.config.model import RoiConfig
from frcnn.ops.sampling import top_slots
from frcnn.structures import Targets

IOU_RANK = 75  # the threshold follows the IoU of an image's 75th best proposal
ERROR_RANK = 10  # beta follows its 10th smallest centre offset
SMALLEST_BETA = 1e-4


class DynamicThresholds(nn.Module):
    """The IoU threshold and smooth L1's beta. The configured values are their loosest."""

    iou: Tensor
    beta: Tensor
    history: Tensor

    def __init__(self, config: RoiConfig) -> None:
        super().__init__()
        self.lowest_iou = config.positive_iou
        self.largest_beta = max(config.smooth_l1_beta, SMALLEST_BETA)
        self.register_buffer("iou", torch.full((), self.lowest_iou))
        self.register_buffer("beta", torch.full((), self.largest_beta))
        self.register_buffer("history", torch.zeros(config.dynamic_interval, 2))

    def observe(self, proposal_ious: Tensor, targets: Targets) -> dict[str, Tensor]:
        """[B] statistics, taken for each image so that they add up over any split of a batch."""
        positive = targets.labels > 0
        offsets = targets.deltas[..., :2].abs().mean(-1)
        smallest = -top_slots(torch.where(positive, -offsets, -torch.inf), ERROR_RANK)[0]
        return {
            "dynamic_iou": top_slots(proposal_ious, IOU_RANK)[0][:, -1].clamp(min=0),
            "dynamic_offset": smallest.nan_to_num(posinf=0.0).amax(1),
            "dynamic_images": positive.any(1),
        }

    def update(self, step: int, totals: dict[str, Tensor]) -> None:
        """Take in one step's statistics, summed over the global batch."""
        sums = torch.stack([totals["dynamic_iou"], totals["dynamic_offset"]])
        self.history[step % len(self.history)].copy_(sums / totals["dynamic_images"])
        self.history.nan_to_num_(nan=-1.0, posinf=-1.0)  # a step with no objects tells nothing
        if (step + 1) % len(self.history) == 0:
            ious, offsets = torch.where(self.history >= 0, self.history, torch.nan).unbind(1)
            self.iou.copy_(ious.nanmean().nan_to_num(0.0).clamp(min=self.lowest_iou))
            beta = offsets.nanmedian().nan_to_num(self.largest_beta)
            self.beta.copy_(beta.clamp(SMALLEST_BETA, self.largest_beta))
