"""Fitting pictures to the network's input. Training, evaluation and prediction all use this."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.structures import Images


def resize(picture: Tensor, size: Sequence[int]) -> Tensor:
    """Resize uint8 [H, W, 3] with antialiasing."""
    if tuple(picture.shape[:2]) == tuple(size):
        return picture
    planes = picture[None].permute(0, 3, 1, 2)
    return F.interpolate(planes, list(size), mode="bilinear", antialias=True)[0].permute(1, 2, 0)


def stack_on_canvas(pictures: Sequence[Tensor], canvas: Sequence[int]) -> Images:
    """Put uint8 [H, W, 3] pictures at the top left of one channels-last batch."""
    pixels = torch.zeros(len(pictures), *canvas, 3, dtype=torch.uint8)
    for slot, picture in zip(pixels, pictures, strict=True):
        slot[: picture.shape[0], : picture.shape[1]] = picture
    sizes = torch.tensor([picture.shape[:2] for picture in pictures], dtype=torch.int64)
    return Images(pixels.permute(0, 3, 1, 2), sizes.view(-1, 2))


def rescale_boxes(boxes: Tensor, size: Tensor, new_size: Tensor) -> Tensor:
    """Boxes [..., K, 4] on a picture of height and width `size` [..., 2], moved to `new_size`."""
    old, new = (torch.cat([s.flip(-1)] * 2, -1)[..., None, :].to(boxes) for s in (size, new_size))
    return boxes * new / old
