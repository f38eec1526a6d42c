"""Check that memory is bounded with crowded pictures, and level over a long run. Linux only.

    scripts/run python scripts/soak.py [--steps 5000] [--only crowd|length]

crowd:  two steps at 800x1344 with 2,000 objects need at most 1 GB more than with 10, for each
        matcher. The model is the default ResNet-18 FPN, with random weights.
length: a tiny model with a loader worker, validation and saves. After the first fifth, the trainer
        and its worker together may gain 5% in memory, and one open file (a batch on its way).
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from frcnn.cli.main import main as frcnn
from frcnn.data.synthetic import Scene, write_shapes
from frcnn.engine.step import TrainingStep
from tests.engine import runs
from tests.engine.jobs import Job

MOST_FOR_A_CROWD = 1000  # MB
MOST_GROWTH = 1.05


def crowd_is_bounded(scratch: Path) -> bool:
    peaks = {}
    for objects, matcher in ((10, "max_iou"), (2000, "max_iou"), (2000, "greedy")):
        folder = scratch / f"{objects}-{matcher}"
        words = [
            *("train", f"data.root={_crowded_picture(folder / 'data', objects)}"),
            *(
                f"output={folder}/run",
                f"model.rpn.matcher={matcher}",
                f"model.roi.matcher={matcher}",
            ),
            *"fit=false device=cpu model.backbone.pretrained=false optim.lr=1e-6".split(),
            *"model.input.long_side=1344 train.batch_size=1 train.steps=2".split(),
        ]
        seen = _watched(words, folder / "samples.json", every=1)
        assert {(s["objects"], *s["canvas"]) for s in seen} == {(objects, 800, 1344)}, seen
        peaks[objects, matcher] = seen[-1]["peak"]
        print(f"{objects:5} objects, {matcher:8} peak {seen[-1]['peak']:.0f} MB")
    return max(peaks.values()) - peaks[10, "max_iou"] <= MOST_FOR_A_CROWD


def _crowded_picture(root: Path, objects: int) -> Path:
    write_shapes(root, {"train": 1}, Scene(800, 1344))
    rng, file = np.random.default_rng(0), root / "annotations/instances_train.json"
    sides = np.exp(rng.uniform(np.log(8), np.log(300), (objects, 2)))
    boxes = np.hstack([rng.uniform(0, (1344, 800) - sides), sides]).tolist()
    rows = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"annotations": rows}))
    return root


def length_is_level(scratch: Path, steps: int) -> bool:
    keys = {"train.steps": steps, "train.batch_size": 1, "train.validations": 20}
    keys |= {"train.log_steps": 10, "train.save_minutes": 0.1, "data.workers": 1}
    keys |= {"optim.lr": 0.002, "augment.scale_range": [0.6, 1.2]}
    words = runs.command(runs.write_data(scratch / "data"), scratch / "run", keys)
    seen = _watched(words, scratch / "samples.json", every=max(1, steps // 100))
    memory, files = (
        [statistics.median(s[key] for s in fifth) for fifth in np.array_split(seen, 5)]
        for key in ("memory", "files")
    )
    print(f"Medians of each fifth of {steps:,} steps")
    print("  memory, MB:", *(f"{value:.0f}" for value in memory))
    print("  open files:", *(f"{value:.0f}" for value in files))
    return memory[-1] <= MOST_GROWTH * memory[1] and files[-1] <= files[1] + 1


def _watched(words: list[str], file: Path, every: int) -> list[dict]:
    job = Job(words, program=partial(_train_and_sample, file, every))
    assert job.wait(patience=None) == 0, job.output
    return json.loads(file.read_text())


def _train_and_sample(file: Path, every: int, words: list[str]) -> int:
    def step_and_sample(self, batch, step, rate):
        result = take_step(self, batch, step, rate)
        if step % every == 0:
            seen = {"objects": int(result.terms["objects"].sum())}
            samples.append(seen | {"canvas": batch.images.pixels.shape[2:]} | _usage())
        return result

    samples, take_step = [], TrainingStep.__call__
    TrainingStep.__call__ = step_and_sample
    status = frcnn(words)
    file.write_text(json.dumps(samples))
    return status


def _usage() -> dict[str, float]:
    ids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
    pages = sum(int(Path(f"/proc/{id_}/statm").read_text().split()[1]) for id_ in ids)
    return {
        "memory": pages * resource.getpagesize() / 1e6,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "files": sum(len(os.listdir(f"/proc/{id_}/fd")) for id_ in ids),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--only", choices=["crowd", "length"])
    flags = parser.parse_args()
    checks = {"crowd": crowd_is_bounded, "length": partial(length_is_level, steps=flags.steps)}
    with tempfile.TemporaryDirectory() as scratch:
        names = [flags.only] if flags.only else list(checks)
        failed = [name for name in names if not checks[name](Path(scratch))]
    print(f"Failed: {', '.join(failed)}" if failed else "Passed.")
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
