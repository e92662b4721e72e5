import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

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


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """Gives `make(name, fill)`: a folder that `fill` writes once a run, however many workers ask for it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root

    def make(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                fill(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return make


@pytest.fixture(scope="session")
def demo_run(shared_folder):
    """The folder that a real `w2t demo` left, with what it printed in `output.txt`. W2T_TEST_DEMO names a ready one."""

    def run_demo(out):
        done = subprocess.run([sys.executable, "-m", "w2t_cli", "demo", "--out", out], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        (out / "output.txt").write_text(done.stdout)

    return Path(os.environ.get("W2T_TEST_DEMO") or shared_folder("demo", run_demo))
