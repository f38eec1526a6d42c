"""How much model a machine and a time budget afford."""

from dataclasses import dataclass, replace

from frcnn.config.run import RunConfig

CORE_MINUTES_FOR_DEEPER = 10
CORE_SECONDS_A_PICTURE_FOR_DETAIL = 3  # with bf16; twice that without
MOST_SIDE_FOR_DETAIL = 448  # larger pictures are learnt in windows, which use up the time
GPU_MINUTES_FOR_FULL = 2
# A process that runs out of main memory is killed, not told, so on a CPU the limit is a rule.
CPU_PIXELS_AT_ONCE, CPU_ROIS_AT_ONCE = 2_400_000, 2048
CPU_PIXELS_FOR_FULL_SPEED = 600_000  # more at once only costs memory, unless statistics need it


@dataclass(frozen=True)
class Machine:
    on_gpu: bool
    cores: int
    ranks: int = 1
    fast_bf16: bool = False


@dataclass(frozen=True)
class Tier:
    name: str
    backbone: str
    frozen_stride: int = 4
    channels: int = 96
    head_width: int = 512
    small_side: int = 20  # pixels that a small object should span
    least_side: int = 192  # the short side is never less, unless the pictures are tiny
    whole_side: int = 320  # pictures of more than this, squared, are trained on in windows...
    window_side: int = 160  # ...of this side, or that of the large objects
    rois: int = 48  # the fewest an image
    batch: int = 4
    lr: float = 1e-3
    last_stage: bool = False  # keep the backbone's stride 32, however small the objects
    thorough_prediction: bool = False  # a look at the mirrored picture too, and Soft-NMS
    epochs: int = 30  # when no length is given...
    steps: tuple[int, int] = (1000, 20_000)  # ...within these bounds


LIGHT = Tier("a small budget", "resnet18.tv_in1k")
DEEPER = replace(
    LIGHT,
    name="a longer run on a CPU",
    backbone="resnet34d.ra2_in1k",
    least_side=224,
    thorough_prediction=True,
)
# More passes over a few pictures would learn their labels' mistakes, so the time goes into pixels.
DETAILED = replace(
    DEEPER,
    name="a few pictures of small objects, with time to spare",
    backbone=LIGHT.backbone,
    frozen_stride=0,
    small_side=30,
    whole_side=576,
    window_side=256,
    last_stage=True,
)
FULL = Tier(
    "a GPU",
    "resnet50.a1_in1k",
    channels=256,
    head_width=1024,
    small_side=32,
    least_side=640,
    whole_side=1024,
    window_side=1024,
    rois=256,
    batch=8,
    lr=2e-4,
    last_stage=True,
    epochs=36,
    steps=(2000, 180_000),
)
SCRATCH = Tier(
    "generated shapes",
    "resnet10t",
    channels=64,
    head_width=256,
    small_side=16,
    least_side=128,
    rois=32,
    epochs=2,
    steps=(700, 5000),
)


def choose_tier(config: RunConfig, machine: Machine, pictures: int, small: float) -> Tier:
    """`small` is the size of small objects, as a share of their picture's short side."""
    minutes = config.train.minutes
    if config.data.root is None and config.init is None:
        return SCRATCH
    if machine.on_gpu:
        return FULL if minutes is None or minutes >= GPU_MINUTES_FOR_FULL else LIGHT
    core_minutes = (minutes or 0) * machine.cores
    if core_minutes < CORE_MINUTES_FOR_DEEPER:
        return LIGHT
    needed = CORE_SECONDS_A_PICTURE_FOR_DETAIL * pictures * (1 if machine.fast_bf16 else 2)
    gains = DEEPER.least_side < DETAILED.small_side / small <= MOST_SIDE_FOR_DETAIL
    return DETAILED if gains and 60 * core_minutes >= needed else DEEPER


def cpu_images_at_once(pixels: int, rois: int, batch_statistics: bool) -> int:
    most_pixels = CPU_PIXELS_AT_ONCE if batch_statistics else CPU_PIXELS_FOR_FULL_SPEED
    return max(1, min(most_pixels // pixels, CPU_ROIS_AT_ONCE // rois))
