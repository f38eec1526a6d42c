"""Score a model, or a file of detections, and write a report.

frcnn evaluate checkpoint=RUN/best.safetensors data.root=DIR split=test
frcnn evaluate checkpoint=RUN/best.safetensors data.root=DIR model.test.flip=true
frcnn evaluate detections=results.json data.root=DIR     COCO results; needs no pictures
"""

from pathlib import Path
from typing import Any

from frcnn.cli.outputs import unused_output
from frcnn.config.run import DataConfig, Precision, Scorer
from frcnn.config.section import PathText, Section, flatten
from frcnn.errors import UserError


class Options(Section, frozen=True):
    checkpoint: PathText | None = None
    detections: PathText | None = None
    data: DataConfig = DataConfig()
    split: str | None = None
    output: PathText | None = None
    device: str = "auto"
    precision: Precision = "auto"
    scorer: Scorer = "fast"
    model: dict[str, Any] = {}


def run(options: Options) -> None:
    if (options.checkpoint is None) == (options.detections is None):
        raise UserError("Give one of checkpoint=MODEL_FILE and detections=RESULTS_FILE.")
    output = unused_output(
        options.output, "metrics.json", "detections.json", "report.html", "config.yaml"
    )
    if options.detections:
        _score_file(Path(options.detections), output, options)
    elif options.checkpoint:
        from frcnn.engine.checkpoint_scoring import evaluate_checkpoint

        settings = flatten(options.model), options.device, options.precision, options.scorer
        evaluate_checkpoint(options.checkpoint, options.data, options.split, output, *settings)


def _score_file(file: Path, output: Path, options: Options) -> None:
    from frcnn.data.dataset import load_dataset
    from frcnn.data.splits import HELD_OUT, evaluation_split
    from frcnn.data.synthetic import generated_root
    from frcnn.metrics.results_file import read_results
    from frcnn.report.evaluation import write_evaluation

    if options.model:
        raise UserError("model.* keys change a model, so they need checkpoint=, not detections=.")
    wanted = options.split or options.data.val or "val"
    dataset = load_dataset(options.data.root or generated_root(), splits=[wanted])
    split = evaluation_split(
        dataset, options.split, options.data, options.data.holdout if wanted == HELD_OUT else None
    )
    results = read_results(file, split, dataset.labels_by_id(split))
    write_evaluation(output, split, results, title=file.name, scorer=options.scorer)
