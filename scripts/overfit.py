"""Shows that each model family and each matcher learns, by overfitting eight small pictures.

It takes the first eight training pictures whose objects are still 24 pixels across at the reduced
size, starts from ImageNet weights, and stops each case once it scores AP50 0.9 on them.
"""

import argparse
import sys

import numpy as np
import torch

from frcnn.allocator import keep_freed_memory
from frcnn.annotations import Annotations
from frcnn.cli.compose import Library
from frcnn.config.model import InputConfig
from frcnn.config.run import DataConfig, RunConfig
from frcnn.config.section import Tree, parse
from frcnn.data.batch_plan import TrainingPlan
from frcnn.data.dataset import load_dataset
from frcnn.data.loader import make_batch
from frcnn.data.selection import subset
from frcnn.data.splits import training_splits
from frcnn.devices import choose_device, has_fast_bf16
from frcnn.engine.distributed import Ranks
from frcnn.engine.evaluate import Evaluator
from frcnn.engine.schedule import learning_rate
from frcnn.engine.step import TrainingStep
from frcnn.errors import UserError
from frcnn.metrics.scoring import score
from frcnn.models.detector import Detector

PICTURES, SMALLEST_OBJECT, GOAL = 8, 24, 0.9
MOST_STEPS, SCORE_EVERY = 600, 20
SIZE = InputConfig(short_side=128, long_side=192)
REDUCED = {
    "model.input.short_side": SIZE.short_side,
    "model.input.long_side": SIZE.long_side,
    "model.rpn.samples": 64,
    "model.rpn.train_pre_nms": 300,
    "model.rpn.train_top_n": 100,
    "model.rpn.test_pre_nms": 300,
    "model.rpn.test_top_n": 30,
    "model.roi.samples": 24,
    "augment.flip": 0.0,
    "optim.lr": 3e-4,
    "optim.backbone_lr_factor": 0.2,
    "optim.warmup_steps": 10,
    "train.batch_size": 4,
}
PYRAMID = {
    "model.backbone.name": "resnet18.tv_in1k",
    "model.neck.channels": 64,
    "model.anchors.sizes": [[16], [32], [64], [96], [128]],
    "model.roi.canonical_size": 96,
    "model.roi.width": 256,
    "optim.lr": 1e-3,
    "optim.backbone_lr_factor": 0.1,
}
ONE_MAP = {"model.anchors.sizes": [[32, 64, 96]]}
GREEDY = {"model.rpn.matcher": "greedy", "model.roi.matcher": "greedy"}
# A file of configs/model, and what is changed in it.
CASES: dict[str, tuple[str, Tree]] = {
    "fpn": ("resnet18_fpn", PYRAMID),
    "greedy": ("resnet18_fpn", PYRAMID | GREEDY),
    "v2": ("resnet50_fpn_v2", PYRAMID),
    "cascade": ("cascade_resnet50_fpn", PYRAMID),
    "convnext": ("convnext_tiny_fpn", PYRAMID | {"model.backbone.name": "convnext_atto.d2_in1k"}),
    "c4": ("resnet50_c4", ONE_MAP | {"model.backbone.name": "resnet18.tv_in1k"}),
    "vgg16": ("vgg16", ONE_MAP | {"optim.lr": 1e-4, "optim.backbone_lr_factor": 0.5}),
}


def choose_pictures(root: str) -> Annotations:
    split, _ = training_splits(load_dataset(root), DataConfig(holdout=0))
    sides = (split.boxes[:, 2:] - split.boxes[:, :2]).min(1)
    chosen = []
    for image, size in enumerate(split.sizes):
        objects = sides[split.rows(image)][~split.ignore[split.rows(image)]]
        if len(objects) and np.all(objects * SIZE.scale(*size) >= SMALLEST_OBJECT):
            chosen.append(image)
    if len(chosen) < PICTURES:
        raise UserError(f"{root} has only {len(chosen)} pictures whose objects are large enough.")
    return subset(split, chosen[:PICTURES])


def overfit(name: str, pictures: Annotations, ranks: Ranks) -> tuple[float, int]:
    """The AP50 reached, and the steps that it took."""
    family, changes = CASES[name]
    precision = {"precision": "bf16" if has_fast_bf16(ranks.device) else "auto"}
    recipe = Library().recipe({"model": family, "optim": "adamw"})
    config = parse(RunConfig, recipe | REDUCED | changes | precision)
    torch.manual_seed(config.seed)
    detector = Detector(config.model, len(pictures.classes), pretrained=True)
    plan, train = TrainingPlan(pictures, config), TrainingStep(detector, config, ranks)
    for step in range(MOST_STEPS):
        train(make_batch(plan.order(step)), step, learning_rate(step, MOST_STEPS, config.optim))
        if (step + 1) % SCORE_EVERY == 0:
            found = Evaluator(detector, pictures.classes, ranks).run(pictures)
            ap50 = score(pictures, found.detections)["coco"]["AP50"]
            if ap50 >= GOAL:
                break
            detector.train()
    return ap50, step + 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="a data set, as for data.root")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    options = parser.parse_args()
    keep_freed_memory()
    pictures, ranks = choose_pictures(options.root), Ranks(choose_device(options.device))
    labels = pictures.labels[~pictures.ignore]
    print(f"{len(pictures)} pictures, {len(labels)} objects of {len(set(labels))} classes")
    scores = []
    for name in options.cases:
        ap50, steps = overfit(name, pictures, ranks)
        print(f"{name:<10}AP50 {ap50:.3f} after {steps} steps", flush=True)
        scores.append(ap50)
    return int(min(scores) < GOAL)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
