"""torchvision's Faster R-CNN as it comes, stepped as its reference scripts step it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import to_dtype, to_image

from scripts.benchmarks.harness import Job
from scripts.benchmarks.workload import CLASSES, Workload

RATE = 1e-6  # so low that both sides keep the same weights, and so the same work


def build(backbone: str, short_side: int, long_side: int) -> Any:
    """Seeded random weights, scaled so that features stay finite and there are detections."""
    torch.manual_seed(0)
    pyramid = resnet_fpn_backbone(backbone_name=backbone, weights=None)
    model = FasterRCNN(pyramid, CLASSES + 1, min_size=short_side, max_size=long_side)
    for block in model.backbone.body.modules():
        if hasattr(block, "downsample"):
            getattr(block, "bn3", block.bn2).weight.fill_(0.25)
    torch.nn.init.normal_(model.roi_heads.box_predictor.cls_score.weight, std=0.25)
    return model


def stepper(model: Any, device: str) -> Callable[[Sequence[Tensor], Sequence[dict]], None]:
    """One update from float pictures and their targets, with AMP on a GPU."""
    model.to(device).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.SGD(weights, RATE, momentum=0.9, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(enabled=device != "cpu")

    def step(pictures: Sequence[Tensor], targets: Sequence[dict]) -> None:
        pictures = [picture.to(device) for picture in pictures]
        targets = [{key: value.to(device) for key, value in t.items()} for t in targets]
        with torch.autocast(torch.device(device).type, enabled=scaler.is_enabled()):
            loss = sum(model(pictures, targets).values())
        assert loss.isfinite()
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()

    return step


def as_input(picture: Any) -> Tensor:
    return to_dtype(to_image(picture), scale=True)


def training(backbone: str, work: Workload, device: str, channels_last: bool = False) -> Job:
    model = build(backbone, *work.pixels.shape[1:3])
    step = stepper(model.to(memory_format=torch.channels_last) if channels_last else model, device)
    pictures = [as_input(picture) for picture in work.pixels]
    targets = [
        {"boxes": torch.from_numpy(boxes), "labels": torch.from_numpy(labels + 1)}
        for boxes, labels in zip(work.boxes, work.labels, strict=True)
    ]
    return lambda: step(pictures, targets)


def inference(backbone: str, work: Workload, device: str) -> Job:
    """From arrays to detections in main memory, in float32."""
    model = build(backbone, *work.pixels.shape[1:3]).to(device).eval()

    @torch.inference_mode()
    def predict() -> object:
        found = model([as_input(picture).to(device) for picture in work.pixels])
        return [{key: value.cpu() for key, value in one.items()} for one in found]

    return predict


def loader(root: str, batch: int, workers: int) -> DataLoader:
    """The reference's pipeline on a COCO folder. A batch is a list of (picture, target)."""
    steps = [v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    transforms = v2.Compose([*steps, v2.ToPureTensor()])
    coco = CocoDetection(f"{root}/train", f"{root}/train.json", transforms=transforms)
    dataset = wrap_dataset_for_transforms_v2(coco, target_keys=("boxes", "labels"))
    return DataLoader(dataset, batch, shuffle=True, num_workers=workers, collate_fn=list)


def epoch(root: str, backbone: str, sides: tuple[int, int], batch: int, device: str) -> None:
    """One pass over a COCO folder. Prints when each step ends."""
    step = stepper(build(backbone, *sides), device)
    for pairs in loader(root, batch, workers=4):
        step(*zip(*pairs, strict=True))
        print("step", time.time())
