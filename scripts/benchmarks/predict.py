"""From picture files to results, and a model to and from disk, beside torchvision or a floor."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms.v2.functional import to_image, to_pil_image
from torchvision.utils import draw_bounding_boxes

import frcnn
from frcnn.model_file import read_model, write_model
from scripts.benchmarks import peer
from scripts.benchmarks.harness import (
    Job,
    Row,
    Settings,
    in_fresh_process,
    interleaved,
    interleaved_apart,
)
from scripts.benchmarks.step import write_peer_weights
from scripts.benchmarks.workload import workload

BACKBONE = "resnet18"
Size = tuple[int, int]


def run(settings: Settings) -> Iterator[Row]:
    size, count = ((96, 128), 2) if settings.quick else ((480, 640), 6)
    rounds = {"rounds": 1, "warmup": 0} if settings.quick else {"rounds": 2, "warmup": 1}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_peer_weights(folder, BACKBONE, *size)
        torch.save(peer.build(BACKBONE, *size).state_dict(), folder / "peer.pth")
        for height, width in [size] if settings.quick else [size, (3000, 4000)]:
            photos = _write_photos(folder / str(width), settings, count, (height, width))
            what = f"{BACKBONE}-FPN, {count} JPEGs of {height}x{width}"
            ours, theirs = interleaved_apart(
                partial(_from_python, model, photos, settings.device),
                partial(_peer_from_python, folder, photos, size, settings.device),
                **rounds,
            )
            yield Row(
                f"predict from Python, {what}", "s", ours.seconds, theirs.seconds, "torchvision"
            )
            keys = f"checkpoint={model}", f"source={photos}", f"device={settings.device}"
            script = f"_peer_script({scratch!r}, {str(photos)!r}, {size}, {settings.device!r})"
            seconds = interleaved(
                partial(_command, "predict", *keys),
                partial(_python, "-c", f"from {__name__} import _peer_script; {script}"),
                rounds=1,
                warmup=0,
            )
            yield Row(f"frcnn predict, drawing included, {what}", "s", *seconds, "torchvision")
        yield from _files(model, folder, size)
        if not settings.quick:
            yield _export(model, folder, size)


def _write_photos(folder: Path, settings: Settings, count: int, size: Size) -> Path:
    folder.mkdir()
    for number, pixels in enumerate(workload(settings.data, count, (480, 640)).pixels):
        Image.fromarray(pixels).resize(size[::-1]).save(folder / f"{number}.jpg", quality=92)
    return folder


def _from_python(model: Path, photos: Path, device: str) -> Job:
    return partial(frcnn.load(model, device).predict, sorted(photos.iterdir()))


def _peer_from_python(folder: Path, photos: Path, size: Size, device: str) -> Job:
    model = _peer_model(folder, size).to(device)
    return lambda: [_peer_find(model, Image.open(file), device) for file in photos.iterdir()]


def _peer_model(folder: Path, size: Size) -> torch.nn.Module:
    model = peer.build(BACKBONE, *size)
    model.load_state_dict(torch.load(folder / "peer.pth"))
    return model.eval()


@torch.inference_mode()
def _peer_find(model: torch.nn.Module, picture: Image.Image, device: str) -> dict:
    [found] = model([peer.as_input(picture).to(device)])
    return {key: value[found["scores"] >= 0.5].cpu() for key, value in found.items()}


def _peer_script(folder: str, photos: str, size: Size, device: str) -> None:
    """What torchvision's documentation has its users write."""
    model = _peer_model(Path(folder), size).to(device)
    for file in Path(photos).iterdir():
        picture = Image.open(file)
        found = _peer_find(model, picture, device)
        captions = [f"{score:.2f}" for score in found["scores"]]
        drawn = draw_bounding_boxes(to_image(picture), found["boxes"], captions)
        to_pil_image(drawn).save(Path(folder, file.name), quality=90)


def _python(*words: str) -> None:
    subprocess.run(
        [sys.executable, *words], cwd=Path(__file__).parents[2], check=True, capture_output=True
    )


def _command(*words: str) -> None:
    with tempfile.TemporaryDirectory() as output:
        _python("-m", "frcnn", *words, f"output={output}")


def _files(model: Path, folder: Path, size: Size) -> Iterator[Row]:
    stored, content = read_model(model), model.read_bytes()

    def write_bytes() -> None:
        with (folder / "bytes").open("wb") as file:
            file.write(content)
            os.fsync(file.fileno())

    seconds = interleaved(partial(write_model, folder / "copy", stored), write_bytes, rounds=3)
    yield Row(f"save {BACKBONE}-FPN", "s", *seconds, "writing and syncing as many bytes")
    seconds = interleaved(
        partial(frcnn.load, model, "cpu"), partial(_peer_model, folder, size), rounds=3
    )
    yield Row(f"load {BACKBONE}-FPN", "s", *seconds, "torchvision")


def _export(model: Path, folder: Path, size: Size) -> Row:
    ours = in_fresh_process(partial(_our_export, model, folder))
    theirs = in_fresh_process(partial(_peer_export, folder, size))
    name = f"export {BACKBONE}-FPN, with its check"
    return Row(name, "s", ours.seconds, theirs.seconds, "torchvision by TorchScript, unchecked")


def _our_export(model: Path, folder: Path) -> None:
    from frcnn.export.onnx_file import export_onnx  # an optional extra

    export_onnx(frcnn.load(model, "cpu"), folder / "model.onnx")


def _peer_export(folder: Path, size: Size) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        torch.onnx.export(
            _peer_model(folder, size),
            ([torch.rand(3, *size)],),
            folder / "peer.onnx",
            input_names=["image"],
            dynamic_axes={"image": [1, 2]},
            dynamo=False,
        )
