"""Times frcnn beside its peers, in one run, and prints the ratios."""

import argparse
import importlib
import json
import pkgutil
import sys
import traceback
from pathlib import Path

# A script sees only its own folder, and the benchmarks are imported as scripts.benchmarks.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from frcnn.files import write_atomically
from frcnn.report.terminal import console, print_table
from scripts.benchmarks.harness import Row, Settings

FOLDER = Path(__file__).parent / "benchmarks"


def available() -> list[str]:
    """The modules that define `run`, found without importing them."""
    names = (module.name for module in pkgutil.iter_modules([str(FOLDER)]))
    return [name for name in names if "\ndef run(" in (FOLDER / f"{name}.py").read_text("utf-8")]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(available())}")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--data", type=Path, help="a folder of real pictures; else generated ones")
    parser.add_argument("--quick", action="store_true", help="tiny inputs, to see that it runs")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args(arguments)
    if unknown := sorted(set(options.names) - set(available())):
        parser.error(f"no benchmark is named {unknown[0]}; choose from {', '.join(available())}")
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")
    if options.json and options.json.exists():
        parser.error(f"--json {options.json} exists already")
    return options


def measure(names: list[str], settings: Settings) -> tuple[list[Row], list[str]]:
    """All rows, and the names of the benchmarks that failed. One failure stops no other."""
    rows, failed = [], []
    for name in names:
        console.print(f"Running {name}")
        try:
            for row in importlib.import_module(f"scripts.benchmarks.{name}").run(settings):
                rows.append(row)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    return rows, failed


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    import torch  # not at the top, which every benchmark's own process imports again

    found = "cuda" if torch.cuda.is_available() else "cpu"
    device = found if options.device == "auto" else options.device
    rows, failed = measure(
        options.names or available(), Settings(device, options.data, options.quick)
    )

    threads = f"{torch.get_num_threads()} CPU threads"
    machine = torch.cuda.get_device_name(device) if device.startswith("cuda") else threads
    title = f"{machine}, torch {torch.__version__}{', quick' if options.quick else ''}"
    cells = [
        (row.name, row.unit, row.ours, row.peer, row.ratio and f"{row.ratio:.2f}x", row.peer_name)
        for row in rows
    ]
    print_table(title, ["cost", "unit", "frcnn", "peer", "peer / frcnn", "peer is"], cells)
    if options.json:
        records = [row._asdict() | {"ratio": row.ratio} for row in rows]
        report = {"machine": title, "rows": records, "failed": failed}
        write_atomically(options.json, json.dumps(report, indent=2))
    if failed:
        console.print(f"Failed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
