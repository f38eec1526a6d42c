"""What the fitted recipe reaches in the time that torchvision needs for so many steps.

The peer is torchvision's ResNet-18 FPN, channels-last, at batch 2. Its step is timed here and now,
so the comparison carries over between machines. frcnn's time is the whole command's.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.benchmarks import peer
from scripts.benchmarks.harness import interleaved_apart
from scripts.benchmarks.workload import workload
from scripts.experiments import frcnn, scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--split", default="test", help="the split to score")
    parser.add_argument("--peer-size", type=int, nargs=2, required=True, metavar=("H", "W"))
    parser.add_argument("--peer-steps", type=float, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    work = workload(options.root, 2, tuple(options.peer_size))
    (step,) = interleaved_apart(
        partial(peer.training, "resnet18", work, "cpu", channels_last=True), rounds=3
    )
    minutes = options.peer_steps * step.seconds / 60
    print(f"The peer's step takes {step.seconds:.2f} s, so train.minutes={minutes:.3f}", flush=True)

    data = f"data.root={options.root}"
    # The best model is chosen on val, which would flatter its score there.
    model = "last.safetensors" if options.split == "val" else "best.safetensors"
    results = []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            run, scored = Path(scratch, "run"), Path(scratch, "scored")
            seconds = frcnn("train", run, data, f"train.minutes={minutes:.3f}", f"seed={seed}")
            frcnn("evaluate", scored, data, f"checkpoint={run / model}", f"split={options.split}")
            results.append((seconds, *scores(scored)))
        print("seed {}: {:.0f} s, AP {:.3f}, AP50 {:.3f}".format(seed, *results[-1]), flush=True)
    means = map(statistics.mean, zip(*results, strict=True))
    print("mean: {:.0f} s, AP {:.3f}, AP50 {:.3f}".format(*means))


if __name__ == "__main__":
    main()
