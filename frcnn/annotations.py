"""Labels and results for a whole split, as flat NumPy arrays.

Boxes are xyxy and continuous, in the pixels of the original picture. N counts images, M objects
and D detections. Nothing here imports torch, so checking and scoring start quickly.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

UserId = int | str


@dataclass(frozen=True)
class Annotations:
    """One split. The objects of image i are rows `offsets[i]:offsets[i + 1]`."""

    name: str
    classes: tuple[str, ...]
    class_ids: tuple[UserId, ...]  # the user's id for each class
    image_ids: tuple[UserId, ...]  # [N] the user's id for each image
    files: tuple[str, ...]  # [N] paths of the pictures
    sizes: NDArray[np.int64]  # [N, 2] height and width of the frame that the boxes are in
    offsets: NDArray[np.int64]  # [N + 1]
    boxes: NDArray[np.float64]  # [M, 4]
    labels: NDArray[np.int64]  # [M] indices into `classes`
    areas: NDArray[np.float64]  # [M] the given area, else the box's; decides COCO's size bands
    crowd: NDArray[np.bool_]  # [M]
    difficult: NDArray[np.bool_]  # [M]

    def __len__(self) -> int:
        return len(self.files)

    def rows(self, image: int) -> slice:
        return slice(int(self.offsets[image]), int(self.offsets[image + 1]))

    @property
    def ignore(self) -> NDArray[np.bool_]:
        """[M] regions that are neither object nor background."""
        return self.crowd | self.difficult

    @property
    def image_index(self) -> NDArray[np.int64]:
        """[M] the image of each object."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))


@dataclass(frozen=True)
class Results:
    """Detections, or proposals, on the images of an `Annotations`. Equal scores keep this order."""

    image_index: NDArray[np.int64]  # [D]
    boxes: NDArray[np.floating]  # [D, 4]
    scores: NDArray[np.floating]  # [D]
    labels: NDArray[np.int64]  # [D] indices into the split's `classes`; 0 for proposals
