"""A generated data set: overlapping shapes of many sizes on clutter. It needs no download."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs
from PIL import Image, ImageDraw

CLASSES = ("rectangle", "ellipse", "triangle", "cross")
_OUTLINES = {
    "rectangle": [(0, 0), (1, 0), (1, 1), (0, 1)],
    "ellipse": [(0.5 + np.cos(t) / 2, 0.5 + np.sin(t) / 2) for t in np.arange(32) * np.pi / 16],
    "triangle": [(0.5, 0), (1, 1), (0, 1)],
    "cross": [
        (x / 3, y / 3)
        for x, y in zip(
            (1, 2, 2, 3, 3, 2, 2, 1, 1, 0, 0, 1), (0, 0, 1, 1, 2, 2, 3, 3, 2, 2, 1, 1), strict=True
        )
    ],
}
_MOST_HIDDEN = 0.25  # of the smaller box, where two overlap
Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Scene:
    """What the pictures look like. Each pair is a range."""

    height: int = 128
    width: int = 160
    objects: tuple[int, int] = (0, 6)
    sizes: tuple[float, float] = (18, 64)  # the square root of a box's area
    elongation: tuple[float, float] = (1, 1.8)  # long side / short side


def generated_root() -> Path:
    """The built-in set, drawn into the user's cache when first needed."""
    root = platformdirs.user_cache_path("frcnn", ensure_exists=True) / "shapes-1"
    if not root.is_dir():
        # Several ranks may draw at once; the first rename wins, and all drew the same.
        scratch = Path(tempfile.mkdtemp(dir=root.parent))
        write_shapes(scratch, {"train": 1500, "val": 150})
        try:
            scratch.rename(root)
        except OSError:
            shutil.rmtree(scratch)
    return root


def write_shapes(root: Path, splits: dict[str, int], scene: Scene = Scene(), seed: int = 0) -> Path:  # noqa: B008
    """Write a COCO data set with this many pictures in each split."""
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
    for split_number, (split, count) in enumerate(splits.items()):
        (root / split).mkdir(exist_ok=True)
        images, objects = [], []
        for image in range(1, count + 1):
            picture, shapes = draw_scene(scene, np.random.default_rng([seed, split_number, image]))
            name = f"{split}_{image:05}.jpg"
            picture.save(root / split / name, quality=92)
            size = {"height": scene.height, "width": scene.width}
            images.append({"id": image, "file_name": name, **size})
            objects += [
                {"image_id": image, "category_id": label + 1, "bbox": box} for label, box in shapes
            ]
        numbered = [{"id": number, **item} for number, item in enumerate(objects, 1)]
        labels = {"images": images, "annotations": numbered, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(labels))
    return root


def draw_scene(scene: Scene, rng: np.random.Generator) -> tuple[Image.Image, list[tuple[int, Box]]]:
    """A picture, and the class and xywh box of each shape. Colour says nothing about class."""
    picture = _clutter(scene, rng)
    pen = ImageDraw.Draw(picture)
    shapes = []
    for left, top, width, height in _place_boxes(scene, rng):
        label = int(rng.integers(len(CLASSES)))
        colour = rng.permutation([rng.integers(190, 256), *rng.integers(40, 256, 2)])
        outline = [
            (round(left + x * (width - 1)), round(top + y * (height - 1)))
            for x, y in _OUTLINES[CLASSES[label]]
        ]
        pen.polygon(outline, tuple(colour.tolist()), "black" if min(width, height) > 12 else None)
        shapes.append((label, (left, top, width, height)))
    return picture, shapes


def _clutter(scene: Scene, rng: np.random.Generator) -> Image.Image:
    """Dim patches of colour, crossed by stray lines."""
    coarse = rng.integers(0, 130, (scene.height // 24 + 2, scene.width // 24 + 2, 3), np.uint8)
    picture = Image.fromarray(coarse).resize((scene.width, scene.height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for _ in range(scene.height * scene.width // 2000):
        start = rng.random(2) * picture.size
        ends = [*start, *(start + rng.normal(0, 25, 2))]
        pen.line(ends, tuple(rng.integers(0, 220, 3).tolist()), int(rng.integers(1, 3)))
    return picture


def _place_boxes(scene: Scene, rng: np.random.Generator) -> list[Box]:
    """Boxes that may overlap, but leave each shape recognisable."""
    wanted = rng.integers(*scene.objects, endpoint=True)
    placed = np.empty((0, 4), int)
    frame = np.array([scene.width, scene.height])
    for _ in range(20 * wanted):
        size = np.exp(rng.uniform(*np.log(scene.sizes)))
        stretch = np.sqrt(rng.uniform(*scene.elongation))
        sides = np.minimum(rng.permutation([size * stretch, size / stretch]).round(), frame)
        corner = rng.integers(0, frame - sides, endpoint=True)
        far = np.minimum(placed[:, :2] + placed[:, 2:], corner + sides)
        shared = (far - np.maximum(placed[:, :2], corner)).clip(0).prod(1)
        if (shared <= _MOST_HIDDEN * np.minimum(placed[:, 2:].prod(1), sides.prod())).all():
            placed = np.vstack([placed, [*corner, *sides]]).astype(int)
        if len(placed) == wanted:
            break
    return [tuple(box) for box in placed.tolist()]
