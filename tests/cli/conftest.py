import json

import pytest

from wavepair.cli.main import main


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def command(capsys):
    """Runs a command line. Returns its exit status, stdout (parsed after `--json`) and stderr."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out and "--json" in arguments else out, err

    return run
