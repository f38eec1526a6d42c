"""A training step of each model in configs/model, beside the time that its arithmetic needs.

That floor is the step's multiplications, counted as direct convolutions, at the speed of one large
convolution. Winograd's method does fewer, so a step on a CPU can come close to it or beat it.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import yaml
from torch.utils.flop_counter import FlopCounterMode

from frcnn.config.model import ModelConfig
from frcnn.config.section import flatten, parse
from frcnn.devices import DTYPES, moved, training_precision
from frcnn.models.detector import Detector
from scripts.benchmarks.harness import Job, Row, Settings, interleaved_apart
from scripts.benchmarks.step import as_batch, training
from scripts.benchmarks.workload import CLASSES, Workload, workload

MODELS = Path(__file__).parents[2] / "configs" / "model"
WIDTH, SIDE = 512, 96  # of the large convolution
ITS_OPERATIONS = 2 * 9 * WIDTH**2 * SIDE**2


def run(settings: Settings) -> Iterator[Row]:
    size = (64, 96) if settings.quick else (480, 640)
    work = workload(settings.data, 1 if settings.device == "cpu" else 8, size)
    for file in sorted(MODELS.glob("*.yaml"))[: 1 if settings.quick else None]:
        keys = flatten(yaml.safe_load(file.read_text()))
        config = parse(ModelConfig, keys | ({"roi.samples": 16} if settings.quick else {}))
        ours, peak = interleaved_apart(
            partial(_training, config, work, settings.device),
            partial(_large_convolution, settings.device, len(work.pixels)),
            rounds=1 if settings.quick else 3,
        )
        floor = peak.seconds * _operations(config, work) / (len(work.pixels) * ITS_OPERATIONS)
        name = "train {}, {} x {}x{}".format(file.stem, *work.pixels.shape)
        yield Row(name, "s", ours.seconds, floor, "direct arithmetic")


def _training(config: ModelConfig, work: Workload, device: str) -> Job:
    torch.manual_seed(0)
    return training(Detector(config, CLASSES), work, device)


def _large_convolution(device: str, batch: int) -> Job:
    dtype = DTYPES[training_precision("auto", torch.device(device))]
    features, weight = (
        torch.randn(shape).to(device, dtype, memory_format=torch.channels_last)
        for shape in [(batch, WIDTH, SIDE, SIDE), (WIDTH, WIDTH, 3, 3)]
    )
    return partial(F.conv2d, features, weight, padding=1)


def _operations(config: ModelConfig, work: Workload) -> int:
    meta, batch = torch.device("meta"), as_batch(work)
    with meta:
        detector = Detector(config, CLASSES)
    inputs = moved(batch.images, meta), moved(batch.truth, meta), batch.seeds.to(meta)
    with FlopCounterMode(display=False) as counter:
        losses, _ = detector.losses(*inputs)
        torch.cat(list(losses.values())).sum().backward()
    return counter.get_total_flops()
