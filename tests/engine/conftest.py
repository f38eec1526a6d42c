import signal

import pytest

from frcnn.cli.main import main
from tests.engine.runs import before_step, command, write_data


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def unbroken(data, tmp_path_factory):
    """The folder of a run that nothing disturbed. Tests only read it."""
    folder = tmp_path_factory.mktemp("unbroken")
    assert main(command(data, folder)) == 0
    return folder


@pytest.fixture
def stop():
    """Run a command in this process, and signal it during its `step`th step."""

    def stop(words, step, number=signal.SIGTERM):
        with pytest.MonkeyPatch.context() as patch:
            before_step(patch.setattr, step - 1, lambda *_: signal.raise_signal(number))
            assert main(words) == 128 + number

    return stop
