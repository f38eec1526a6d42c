"""The recipe that YAML files give: Hydra's groups, or the config.yaml of an earlier run.

Nothing here is interpolated or instantiated, so a file can neither read the environment nor run
code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from frcnn.cli.overrides import require_known
from frcnn.config.section import Tree, flatten
from frcnn.errors import UserError

GROUPS = ("data", "model", "optim", "experiment")
MAX_FILE_BYTES = 100_000
MAX_ALIASES = 20


def builtin_folder() -> Path:
    """configs/ lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


@dataclass(frozen=True)
class Library:
    """The built-in config files, and the user's own."""

    extra_folders: Sequence[Path] = ()

    @property
    def folders(self) -> list[Path]:
        return [builtin_folder(), *self.extra_folders]

    def options(self, group: str) -> list[str]:
        return sorted(
            path.relative_to(folder / group).with_suffix("").as_posix()
            for folder in self.folders
            for path in (folder / group).rglob("*.yaml")
        )

    def find(self, name: str) -> Path:
        """The file that --config-name stands for."""
        file = name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"
        for folder in reversed(self.folders):
            if (folder / file).is_file():
                return folder / file
        raise UserError(f"There is no {file} in {' or '.join(map(str, self.folders))}.")

    def recipe(self, chosen: Mapping[str, str | None], file: Path | None = None) -> Tree:
        """Dotted keys from `file`, then from the experiment, then from the other chosen groups."""
        for group, option in chosen.items():
            if option is not None:
                require_known(group, option, self.options(group))
        recipe = _read_plain(file) if file else {}
        if file and "defaults" in recipe:
            named = {group: chosen[group] for group in chosen if self._uses(file, group)}
            recipe = self._compose(file, named)
        # Hydra lets an experiment's own values beat a group that was asked for by name.
        parts = {group: option for group, option in chosen.items() if group != "experiment"}
        if chosen.get("experiment"):
            recipe |= self._compose(builtin_folder() / "train.yaml", chosen)
        if parts:
            recipe |= self._compose(builtin_folder() / "train.yaml", parts)
        return recipe

    def _uses(self, primary: Path, group: str) -> bool:
        """Hydra refuses to override a group that the defaults list does not name."""
        try:
            self._compose(primary, {group: None})
        except UserError:
            return False
        return True

    def _compose(self, primary: Path, chosen: Mapping[str, str | None]) -> Tree:
        import hydra
        import yaml
        from hydra.errors import HydraException
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        search = ",".join(_quote(f"file://{folder.resolve()}") for folder in self.folders)
        overrides = [
            f"{group}={_quote(name)}" if name else f"~{group}" for group, name in chosen.items()
        ]
        try:
            with hydra.initialize_config_dir(str(primary.parent.resolve()), version_base="1.3"):
                tree = hydra.compose(primary.name, [f"hydra.searchpath=[{search}]", *overrides])
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            reason = str(error).partition("\nConfig search path:")[0].strip()
            raise UserError(f"Cannot compose {primary.name}. {reason}") from error
        plain = OmegaConf.to_container(tree, resolve=False)
        assert isinstance(plain, dict)
        return flatten({str(key): value for key, value in plain.items()})


def _quote(text: str) -> str:
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(text, Quote.single).with_quotes()


def _read_plain(file: Path) -> Tree:
    import yaml

    file = file / "config.yaml" if file.is_dir() else file
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{file} is too large for a config. Name a run's config.yaml.")
        text = file.read_bytes()
        # A few lines of nested aliases can stand for billions of values.
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)) > MAX_ALIASES:
            raise UserError(f"{file} has over {MAX_ALIASES} YAML aliases. Write the values out.")
        tree = yaml.safe_load(text)
        if not isinstance(tree, dict):
            raise UserError(f"{file} holds no settings. Name a run's config.yaml.")
        return flatten(tree)
    except OSError as error:
        raise UserError(f"Cannot read the config {file}: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {error}") from error
