"""One VOC XML file."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from frcnn.data.limits import MAX_XML_DEPTH
from frcnn.data.problems import BadFile, error
from frcnn.data.sources import Box, Picture
from frcnn.data.text import class_name, flag, number, peek, read_bytes

_ROOT_TAG = re.compile(rb"<(\w+:)?annotation[\s>/]", re.IGNORECASE)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def is_voc(path: str) -> bool:
    return bool(_ROOT_TAG.search(peek(path, 2048)))


def read_voc_file(picture: Picture) -> str:
    """Fill `picture` from its label file. Returns the picture's name, as the file states it."""
    try:
        root = _parse(picture.label_file)
    except BadFile as bad:
        picture.problems.append(bad.problem)
        return ""
    _fill(picture, root)
    return (root.findtext("filename") or "").strip().replace("\\", "/").rpartition("/")[2]


def _parse(path: str) -> Element:
    """The document, with its tags in lower case and without namespaces."""
    data = read_bytes(path)
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise BadFile(path, "declares XML entities, which are never expanded; remove them.")
    try:
        root = ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as fault:
        raise BadFile(path, f"is not valid XML ({fault}); fix it, and save as UTF-8.") from fault
    level = [root]
    for _ in range(MAX_XML_DEPTH):
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        if not (level := [child for element in level for child in element]):
            break
    else:
        raise BadFile(path, f"is nested deeper than the limit of {MAX_XML_DEPTH} levels.")
    if root.tag != "annotation":
        raise BadFile(path, f"starts with <{root.tag}>, where VOC has <annotation>.")
    return root


def _fill(picture: Picture, root: Element) -> None:
    try:
        height, width = (int(number(root.findtext(f"size/{s}") or "")) for s in ("height", "width"))
        picture.size = (height, width) if 0 < height < 2**31 and 0 < width < 2**31 else (0, 0)
    except (ValueError, OverflowError):
        pass  # the size is optional: the picture's header has it
    for place, element in enumerate(root.iter("object"), 1):
        try:
            name = class_name(element.findtext("name") or "")
            if not name:
                raise ValueError("it has no <name>")
            picture.add(name, _box(element), flag(element.findtext("difficult") or ""))
        except ValueError as fault:
            picture.problems.append(error(picture.label_file, f"object {place}: {fault}."))


def _box(element: Element) -> Box:
    boxes = element.findall("bndbox")  # direct children only: a <part> has its own
    if len(boxes) != 1:
        raise ValueError(f"it needs one <bndbox>, and has {len(boxes)}")
    texts = [boxes[0].findtext(corner) or "" for corner in _CORNERS]
    if not all(texts):
        raise ValueError(f"its <bndbox> has no <{_CORNERS[texts.index('')]}>")
    left, top, right, bottom = map(number, texts)
    if left >= right + 1 or top >= bottom + 1:
        return left, top, right, bottom  # as it is, so that it is reported as inverted
    return _zero_based(left), _zero_based(top), right, bottom


def _zero_based(start: float) -> float:
    """VOC counts pixels from 1 and includes both ends. Some tools write 0 all the same."""
    return 0.0 if 0 <= start < 1 else start - 1
