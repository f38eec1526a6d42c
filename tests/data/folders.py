"""Small data sets for tests, written from a dict of paths and contents."""

import io
import json
import os
import zlib

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 40, 60
PICTURE = object()  # stands for a picture that is unlike every other
ROW = "0 0.5 0.5 0.5 0.5\n"  # the box (15, 10, 45, 30)


def picture_bytes(seed, size=(HEIGHT, WIDTH), form="JPEG", **options):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(coarse).resize(size[::-1]).save(encoded, form, **options)
    return encoded.getvalue()


def write(root, files):
    for name, content in files.items():
        if content is PICTURE:
            content = picture_bytes(zlib.crc32(name.encode()))
        if isinstance(content, dict | list):
            content = json.dumps(content)
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def voc_object(name="cat", box=(16, 11, 45, 30), extra=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
    return f"<object>\n{extra}<name>{name}</name>\n<bndbox>{corners}</bndbox>\n</object>\n"


def voc(*objects, size=(HEIGHT, WIDTH), filename=""):
    frame = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>" if size else ""
    body = "".join(objects or [voc_object()])
    return f"<annotation>\n<filename>{filename}</filename>{frame}\n{body}</annotation>\n"


def coco(*names, categories=((1, "cat"),), size=(HEIGHT, WIDTH)):
    """One object of the first category in each picture."""
    return {
        "images": [
            {"id": n, "file_name": name, "height": size[0], "width": size[1]}
            for n, name in enumerate(names, 1)
        ],
        "annotations": [
            {"id": n, "image_id": n, "category_id": categories[0][0], "bbox": [15, 10, 30, 20]}
            for n in range(1, len(names) + 1)
        ],
        "categories": [{"id": id_, "name": name} for id_, name in categories],
    }


def pictures_by_split(dataset, root):
    return {
        name: [os.path.relpath(file, root) for file in split.files]
        for name, split in dataset.splits.items()
    }


def objects(split):
    pairs = zip(split.labels, split.boxes.round(3).tolist(), strict=True)
    return [(split.classes[label], *box) for label, box in pairs]


def messages(problems, severity):
    return "\n".join(str(problem) for problem in problems if problem.severity == severity)
