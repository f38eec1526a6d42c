import html
import json
import subprocess
import sys

from frcnn.cli.main import main
from tests.data.folders import PICTURE, picture_bytes, voc, voc_object, write
from tests.report.browser import assert_clean_in_browser

ODD_NAMES = ["<script>", "=1+1", "[red]", "${x}", "größe"]


def check(root, output):
    status = main(["check", f"data.root={root}", f"output={output}"])
    return status, json.loads((output / "check.json").read_bytes())


def test_a_dirty_set_yields_all_its_problems_in_one_run(tmp_path):
    labels = {
        "inverted": voc(voc_object(box=(30, 5, 10, 20))),
        "nan": voc(voc_object(box=(1, 1, "nan", 20))),
        "normalised": voc(voc_object(box=(0.1, 0.1, 0.5, 0.5))),
        "broken": "<annotation><object>",
        "resized": voc(size=(400, 600)),
        "outside": voc(voc_object(box=(70, 5, 90, 20))),
        "edge": voc(voc_object(box=(50, 5, 90, 20))),
        "twice": voc(voc_object(), voc_object()),
        "typo": voc(voc_object("Cat")),
    }
    plain = ["truncated", "text", "missing", "original", "both", "copy", "resaved", "orphan"]
    labels |= dict.fromkeys(plain, voc())
    val = ["both", "copy", "resaved"]
    train = [name for name in labels if name not in ("copy", "resaved", "orphan")] + ["unlabelled"]
    pictures = dict.fromkeys({*train, "unlisted"} - {"missing"}, PICTURE)
    pictures |= {"truncated": picture_bytes(1)[:-200], "text": "hello"}
    pictures |= {
        "original": picture_bytes(2),
        "copy": picture_bytes(2),
        "resaved": picture_bytes(2, form="PNG"),
    }
    root = write(
        tmp_path / "data",
        {f"Annotations/{name}.xml": text for name, text in labels.items()}
        | {f"JPEGImages/{name}.jpg": picture for name, picture in pictures.items()}
        | {"ImageSets/Main/train.txt": "\n".join(train), "ImageSets/Main/val.txt": "\n".join(val)},
    )
    status, report = check(root, tmp_path / "out")

    expected = [
        ("error", "inverted.xml", "inverted"),
        ("error", "nan.xml", "not finite"),
        ("error", "normalised.xml", "normalised"),
        ("error", "broken.xml", "not valid XML"),
        ("error", "resized.xml", "600x400"),
        ("error", "truncated.jpg", "truncated"),
        ("error", "text.jpg", "not a picture"),
        ("error", "JPEGImages/missing.jpg", "missing.xml"),
        ("warning", "normalised.xml", "one pixel or less"),
        ("warning", "outside.xml", "no area"),
        ("warning", "edge.xml", "past the edge"),
        ("warning", "twice.xml", "repeating"),
        ("warning", "typo.xml", '"Cat" and "cat"'),
        ("warning", "data", 'val has no objects of "Cat"'),
        ("warning", "both.jpg", "in both train and val"),
        ("warning", "copy.jpg", "original.jpg"),
        ("warning", "resaved.jpg", "original.jpg"),
        ("warning", "orphan.xml", "no split list"),
        ("warning", "unlabelled.jpg", "no label file"),
        ("warning", "unlisted.jpg", "no labels"),
    ]
    for severity, file, words in expected:
        own = [p for p in report["problems"] if p["file"].endswith(f"/{file}")]
        assert any(p["severity"] == severity and words in p["message"] for p in own), file
    assert (status, len(report["problems"])) == (1, len(expected))
    assert report["splits"] == {
        "train": {"images": 15, "boxes": 14},
        "val": {"images": 3, "boxes": 3},
    }


def test_names_come_out_as_typed(tmp_path, capsys):
    files = {
        f"{name}.xml": voc(voc_object(html.escape(name), (16, 11, 90, 30))) for name in ODD_NAMES
    }
    files |= {f"{name}.jpg": PICTURE for name in ODD_NAMES}
    status, report = check(write(tmp_path / "data", files), tmp_path / "out")
    page, terminal = tmp_path / "out" / "report.html", capsys.readouterr().out
    assert (status, report["classes"]) == (0, sorted(ODD_NAMES))
    for name in ODD_NAMES:
        assert f"\n{name} " in terminal and f"{name}.xml" in terminal
        assert f"<td>{html.escape(name)}</td>" in page.read_text(encoding="utf-8")
    assert "Fitted for a CPU" in page.read_text(encoding="utf-8")
    assert_clean_in_browser(page, widths=(500,))


def test_the_result_is_written_even_with_no_layout_and_never_replaced(tmp_path):
    status, report = check(tmp_path / "absent", tmp_path / "out")
    assert (status, report["splits"], report["problems"][0]["severity"]) == (1, {}, "error")
    assert check(write(tmp_path / "data", {"a.xml": voc()}), tmp_path / "out") == (1, report)


def test_torch_is_not_imported(tmp_path):
    root = write(tmp_path / "data", {"a.xml": voc(), "a.jpg": PICTURE})
    code = (
        "import sys, frcnn.cli.main as m; sys.exit(m.main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    keys = [f"data.root={root}", f"output={tmp_path / 'out'}"]
    subprocess.run([sys.executable, "-c", code, "check", *keys], check=True)
