"""Finding objects in pictures with a trained model."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torchvision.ops import batched_nms

from frcnn.allocator import keep_freed_memory
from frcnn.background import map_ahead
from frcnn.data.images import read_image
from frcnn.devices import autocast, choose_device, moved
from frcnn.errors import UserError
from frcnn.metrics.thresholds import DEFAULT_THRESHOLD
from frcnn.model_file import ModelCard
from frcnn.models.detector import Detector
from frcnn.ops.resize import rescale_boxes, resize, stack_on_canvas
from frcnn.tiles import Found, Tiling
from frcnn.torchvision_models import open_model

Picture = str | os.PathLike[str] | Image.Image | np.ndarray
Threshold = float | Mapping[str, float] | None
Precision = Literal["auto", "fp32", "bf16", "fp16"]

GPU_BATCH = 8  # a CPU gains nothing from batches, and its default is 1


@dataclass(frozen=True, eq=False)
class Prediction:
    """The D objects found in one picture, best first. `len` gives D."""

    boxes: NDArray[np.float32]  # [D, 4] xyxy, in the pixels of the original, upright picture
    scores: NDArray[np.float32]  # [D] in 0..1
    labels: NDArray[np.int64]  # [D] indices into the model's `classes`
    names: list[str]  # [D] the class names
    width: int
    height: int
    file: str | None = None  # the path as it was given; None for a picture in memory

    def __len__(self) -> int:
        return len(self.names)

    @property
    def captions(self) -> list[str]:
        """Each name with its score, such as "cat 0.93"."""
        return [f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as in predictions.json."""
        rows = zip(self.boxes.tolist(), self.scores.tolist(), self.names, strict=True)
        detections = [{"box": box, "score": score, "name": name} for box, score, name in rows]
        size = {"width": self.width, "height": self.height}
        return {"file": self.file, **size, "detections": detections}


class _Window(NamedTuple):
    """A picture or one of its tiles, ready for the network."""

    pixels: Tensor  # [H, W, 3] resized
    size: tuple[int, int]  # the height and width before resizing
    frames: NDArray[np.int64]  # [W, 4] all the windows of its picture; the first is the whole
    file: str | None


class Predictor:
    """A trained model, ready for pictures. `frcnn.load` makes one."""

    def __init__(
        self, detector: Detector, card: ModelCard, device: torch.device, precision: str = "auto"
    ) -> None:
        self.detector = detector.to(device).eval()
        self.card = card
        self.device = device
        self.precision = precision

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    @property
    def thresholds(self) -> dict[str, float]:
        """The least score that each class needs by default, as chosen on validation data."""
        stored = self.card.thresholds or [DEFAULT_THRESHOLD] * len(self.classes)
        return dict(zip(self.classes, stored, strict=True))

    def predict(
        self,
        pictures: Picture | Iterable[Picture],
        *,
        threshold: Threshold = None,
        tile: int | None = None,
        tile_overlap: float = Tiling.overlap,
        batch_size: int | None = None,
    ) -> list[Prediction]:
        """A list with one Prediction for each picture, in order. A bad picture raises UserError.

        A picture is a path, a PIL image, or an RGB array [height, width, 3].
        `threshold` replaces the model's own: one score for all classes, or {name: score} for some.
        With 0, the result is all that `evaluate` scores.
        `tile` cuts larger pictures into squares of that many pixels, of which neighbours share
        `tile_overlap`. `batch_size` changes the speed, not the result.
        """
        return list(
            self.stream(
                pictures,
                threshold=threshold,
                tile=tile,
                tile_overlap=tile_overlap,
                batch_size=batch_size,
            )
        )

    def stream(
        self,
        pictures: Picture | Iterable[Picture],
        *,
        threshold: Threshold = None,
        tile: int | None = None,
        tile_overlap: float = Tiling.overlap,
        batch_size: int | None = None,
    ) -> Iterator[Prediction]:
        """`predict`, yielding each result as it is ready: for videos and very many pictures."""
        least, tiling = self._least_scores(threshold), Tiling(tile, tile_overlap)
        if batch_size is None:
            batch_size = 1 if self.device.type == "cpu" else GPU_BATCH
        if batch_size < 1:
            raise UserError(f"batch_size={batch_size} is not valid. Use 1 or more.")
        windows = self._windows(_decoded(pictures), tiling)
        return self._predictions(windows, tiling, least, batch_size)

    def _least_scores(self, threshold: Threshold) -> NDArray[np.float64]:
        changes: Mapping[str, Any] = {}
        if isinstance(threshold, Mapping):
            changes = threshold
        elif threshold is not None:
            changes = dict.fromkeys(self.classes, threshold)
        for name, score in changes.items():
            if name not in self.classes:
                raise UserError(f"threshold names {name!r}, but the classes are {self.classes}.")
            if not isinstance(score, Real) or not 0 <= float(score) <= 1:
                raise UserError(f"threshold={score!r} is not valid. Use a score from 0 to 1.")
        return np.array([changes.get(name, own) for name, own in self.thresholds.items()])

    def _windows(
        self, pictures: Iterable[tuple[NDArray[np.uint8], str | None]], tiling: Tiling
    ) -> Iterator[_Window]:
        for pixels, file in pictures:
            frames = tiling.windows(*pixels.shape[:2])
            for left, top, right, bottom in frames.tolist():
                size = bottom - top, right - left
                part = torch.from_numpy(pixels[top:bottom, left:right])
                resized = resize(part, self.detector.config.input.resized(*size))
                yield _Window(resized, size, frames, file)

    def _predictions(
        self, windows: Iterator[_Window], tiling: Tiling, least: NDArray, batch_size: int
    ) -> Iterator[Prediction]:
        parts, test = [], self.detector.config.test
        while batch := list(itertools.islice(windows, batch_size)):
            for window, found in zip(batch, self._detect(batch), strict=True):
                if len(window.frames) > 1 and test.nms == "soft":  # joining needs one box an object
                    kept = batched_nms(*map(torch.from_numpy, found), test.nms_iou)
                    found = found.where(kept.numpy())
                parts.append(found.where(found.scores >= least[found.labels]))
                if len(parts) == len(window.frames):
                    joined, parts = tiling.join(parts, window.frames), []
                    names = [self.classes[label] for label in joined.labels]
                    width, height = window.frames[0, 2:].tolist()
                    yield Prediction(*joined, names, width, height, window.file)

    @torch.inference_mode()
    def _detect(self, batch: Sequence[_Window]) -> list[Found]:
        """Only equal canvases share a pass, so a result does not depend on its neighbours."""
        canvases = [self.detector.config.input.canvas(*w.pixels.shape[:2]) for w in batch]
        found = {}
        for canvas in dict.fromkeys(canvases):
            members = [number for number, own in enumerate(canvases) if own == canvas]
            images = stack_on_canvas([batch[number].pixels for number in members], canvas)
            with autocast(self.device, self.precision):
                detections = self.detector(moved(images, self.device))
            boxes, scores, labels, valid = (part.cpu() for part in detections)
            boxes = rescale_boxes(
                boxes, images.sizes, torch.tensor([batch[number].size for number in members])
            )
            for row, number in enumerate(members):
                slots = Found(boxes[row].numpy(), scores[row].numpy(), labels[row].numpy())
                found[number] = slots.where(valid[row].numpy())
        return [found[number] for number in range(len(batch))]


def _decoded(pictures: Any) -> Iterator[tuple[NDArray[np.uint8], str | None]]:
    """Each picture's pixels and path."""
    if isinstance(pictures, Tensor):
        raise UserError("Give a tensor as an array [height, width, 3], with `.numpy()`.")
    is_one_array = isinstance(pictures, np.ndarray) and pictures.ndim != 4
    if is_one_array or isinstance(pictures, str | bytes) or not isinstance(pictures, Iterable):
        pictures = [pictures]
    # Only a list of files is read ahead: a camera's frames must be neither awaited nor kept.
    are_files = isinstance(pictures, Sequence) and all(map(_is_path, pictures))
    return map_ahead(_read, pictures) if are_files and len(pictures) > 1 else map(_read, pictures)


def _is_path(picture: object) -> bool:
    return isinstance(picture, str | os.PathLike)


def _read(picture: Any) -> tuple[NDArray[np.uint8], str | None]:
    return read_image(picture), os.fspath(picture) if _is_path(picture) else None


def load(
    source: str | os.PathLike[str],
    device: str | torch.device = "auto",
    *,
    precision: Precision = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> Predictor:
    """Load a model file, or `torchvision:NAME` for one of torchvision's COCO models.

    `device` is auto, cpu, cuda or cuda:N. `precision` auto means float32. `overrides` changes
    settings under `model`, such as {"test.max_detections": 300}.
    """
    if precision not in get_args(Precision):
        raise UserError(f"precision={precision} is not known. Use auto, fp32, bf16 or fp16.")
    chosen = choose_device(str(device))
    stored = open_model(os.fspath(source))
    changes = {key.removeprefix("model."): value for key, value in (overrides or {}).items()}
    detector = stored.build(changes)
    if chosen.type == "cpu":
        keep_freed_memory()
    return Predictor(detector, stored.card, chosen, precision)
