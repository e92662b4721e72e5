import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from w2t_cli.main import main


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("W2T_TEST_DATA"):
        pytest.skip("W2T_TEST_DATA is unset: it names the folder of real slides, bags and questions")
    return Path(os.environ["W2T_TEST_DATA"]).resolve()


@pytest.fixture
def w2t(monkeypatch, capsys):
    """Run the command in this process. Gives `code`, `out` and `err`; fails the test unless `code` is `expect`."""

    def run(*arguments, expect=0):
        monkeypatch.setattr(sys, "argv", ["w2t", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code or 0
        if isinstance(code, str):
            code, err = 1, err + code
        assert code == expect, out + err
        return SimpleNamespace(code=code, out=out, err=err)

    return run
