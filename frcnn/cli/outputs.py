"""Keeping a command from replacing what another has finished."""

from pathlib import Path

from frcnn.errors import UserError


def unused_output(output: str | None, *names: str) -> Path:
    """The `output` folder, provided that it holds none of these files. It may not exist yet."""
    assert output, "the command line fills in a default"
    folder = Path(output)
    if folder.is_file():
        raise UserError(f"output={folder} is a file. Name a folder.")
    for name in names:
        if (folder / name).exists():
            raise UserError(f"{folder / name} exists, and is kept. Choose another output=FOLDER.")
    return folder
