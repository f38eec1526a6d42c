"""The fitted recipe beside COCO's, in equal time, on generated sets that COCO's does not suit."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from frcnn.data.dataset import load_dataset
from frcnn.data.synthetic import Scene, write_shapes
from frcnn.model_file import read_model
from frcnn.recipe.objects import sample_objects
from scripts.experiments import frcnn, scores

SCENES = {
    "tiny": Scene(768, 1024, objects=(10, 30), sizes=(8, 8), elongation=(1, 1)),
    "thin": Scene(384, 512, objects=(2, 8), sizes=(35, 70), elongation=(10, 10)),
    "dense": Scene(512, 640, objects=(300, 300), sizes=(14, 26)),
}
RECIPES = {"fitted": (), "coco": ("experiment=coco_r50_fpn_1x", "train.batch_size=2")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SCENES, default=SCENES)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--minutes", type=float, default=1.0)
    options = parser.parse_args()
    for name in options.sets:
        with tempfile.TemporaryDirectory() as scratch:
            root = write_shapes(Path(scratch, "data"), {"train": 80, "val": 8}, SCENES[name])
            objects = sample_objects(load_dataset(root).select("val"))
            for recipe in options.recipes:
                run = Path(scratch, recipe)
                given = f"data.root={root}", f"train.minutes={options.minutes}", "train.keep=last"
                seconds = frcnn("train", run, *given, *RECIPES[recipe])
                model = read_model(run / "best.safetensors").card.model
                print(
                    f"{name}, {recipe}: {objects.share_with_good_anchor(model):.1%} have a good "
                    "anchor, AP {:.3f}, AP50 {:.3f}, {:.0f} s".format(*scores(run), seconds),
                    flush=True,
                )


if __name__ == "__main__":
    main()
