"""What each fitted default is worth: validation AP when it alone goes back to the usual value."""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.experiments import frcnn, scores

CHANGES = {
    "nothing": "",
    "seed": "seed=1",
    "statistics": "model.backbone.norm=frozen",
    "adamw": "optim.name=adamw",
    "sgd": "optim.name=sgd optim.backbone_lr_factor=1",
    "anchors": "model.backbone.strides=[8,16] model.neck.extra_levels=0 "
    "model.anchors.sizes=[[64],[128]] model.anchors.ratios=[0.5,1,2]",
    "balance": "model.rpn.balance_objects=false model.roi.balance_objects=false",
    "positives": "model.rpn.positive_iou=0.7",
    "scores": "model.roi.iou_aware_scores=false model.test.objectness_share=0",
    "box_loss": "model.roi.box_loss=smooth_l1 model.roi.box_loss_weight=1",
    "focus": "augment.focus=0",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+", help="for every run, as in data.root=DIR")
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=CHANGES)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, with one thread each")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    common = *options.overrides, f"train.steps={options.steps}", "train.validations=1"

    def measure(name: str) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            frcnn("train", run, *common, *CHANGES[name].split())
            return "{}: AP {:.3f}, AP50 {:.3f}".format(name, *scores(run))

    with ThreadPoolExecutor(options.jobs) as pool:
        for line in pool.map(measure, options.changes):
            print(line, flush=True)


if __name__ == "__main__":
    main()
