import io
import sys

import pytest

from shardwright.cli.main import main


@pytest.fixture
def run(monkeypatch, capfd, tmp_path):
    """Runs a command in an empty folder. Returns its exit status and both outputs."""
    monkeypatch.chdir(tmp_path)

    def run(*args, stdin=""):
        monkeypatch.setattr(sys, "argv", ["shardwright", *args])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capfd.readouterr()

    return run
