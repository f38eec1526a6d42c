import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def test_the_pins_meet_every_stated_dependency():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    for stated in map(Requirement, PROJECT["dependencies"] + EXTRAS["export"] + EXTRAS["dev"]):
        versions = [str(pin.specifier).lstrip("=") for pin in pins if pin.name == stated.name]
        assert versions and all(version in stated.specifier for version in versions), stated


def test_every_imported_package_is_a_stated_dependency():
    imported = set()
    for file in (ROOT / "frcnn").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    stated = {Requirement(line).name for line in PROJECT["dependencies"] + EXTRAS["export"]}
    providers = packages_distributions()
    # Triton comes with the builds of torch that can use it.
    for name in imported - sys.stdlib_module_names - {"frcnn", "triton"}:
        assert stated & set(map(canonicalize_name, providers[name])), name
