import html
import json

from frcnn import load
from frcnn.cli.main import main
from tests.data.folders import PICTURE, voc, voc_object, write
from tests.engine.runs import board, command

NAMES = sorted(["<script>", "=1+1", "[red]", "${x}", "größe"])


def test_names_pass_through_a_training_run_as_typed(tmp_path, capsys):
    files = {}
    for stem, name in ((f"{split}/{name}", name) for split in ("train", "val") for name in NAMES):
        files |= {f"{stem}.xml": voc(voc_object(html.escape(name))), f"{stem}.jpg": PICTURE}
    data, run = write(tmp_path / "${data} [é]", files), tmp_path / "[run] ${x}"
    assert main(command(data, run, {"train.steps": 1})) == 0

    assert list(load(run / "best.safetensors", device="cpu").classes) == NAMES
    assert list(json.loads((run / "metrics.json").read_bytes())["per_class"]) == NAMES
    terminal, page = capsys.readouterr().out, (run / "report.html").read_text(encoding="utf-8")
    tags = board(run).Tags()["scalars"]
    for name in NAMES:
        assert f"val_class_AP/{name}" in tags
        assert f"\n{name} " in terminal
        assert html.escape(name) in page
    assert "<script>" not in page
