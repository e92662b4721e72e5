import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from w2t_cli.main import main

# Workers that each took every core would spend their time waiting for each other.
if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ.setdefault("OMP_NUM_THREADS", "1")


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
        monkeypatch.delenv("W2T_DEBUG", raising=False)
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
def free_port():
    """Gives a function, so that the port is chosen just before a launch takes it."""

    def find():
        with socket.create_server(("127.0.0.1", 0)) as free:
            return str(free.getsockname()[1])

    return find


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


def write_planted_cohort(folder, *, patients=90, seed=0, first=0, flipped=False):
    """Feature 0 holds the marker, 1 the grade and 2 the risk. Most patients are censored long before they would die."""
    import torch

    from dataset_builder.build import build_dataset
    from w2t_hf.bags import Bag, Provenance, save_bag

    random, pairs = torch.Generator().manual_seed(seed), []
    grades = ["grade 1", "grade 2", "grade 3"]
    for number in range(patients):
        patient, (marker, grade) = f"P{first + number:04d}", (number % 2, number // 2 % 3)
        risk, luck, leaving = torch.rand(3, generator=random).tolist()
        features = torch.randn(3 + number % 7, 16, generator=random)
        features[:, :3] = 0.1 * features[:, :3] + torch.tensor([marker, 2 - grade if flipped else grade, risk])
        save_bag(Bag(features, provenance=Provenance("planted")), folder / "bags" / f"{patient}.safetensors")
        death, last_seen = 100 + 3000 * (1 - risk) ** 2 * (0.8 + 0.4 * luck), 50 + 2000 * leaving
        asked = [
            {"Question": "What is the grade?", "Choice": grades, "Answer": grades[grade]},
            {"Question": "Is there tissue?", "Choice": ["no", "yes"][:: (-1) ** marker], "Answer": "yes"},
            {"Question": "What is the marker?", "Answer": ["Negative", "Positive"][marker], "Task": "marker"},
            {
                "Question": "What is the survival time?",
                "Answer": f"{min(death, last_seen):.0f}",
                "Event": death < last_seen,
            },
        ]
        split = "train" if number < 0.6 * patients else "validation" if number < 0.75 * patients else "test"
        pairs += [pair | {"Id": patient, "Split": split} for pair in asked]
    (folder / "qa.json").write_text(json.dumps(pairs))
    return build_dataset(qa=[folder / "qa.json"], bags=folder / "bags", out=folder / "planted", synthetic=True).dataset


@pytest.fixture(scope="session")
def planted(shared_folder):
    """A small dataset. `.flags` train a tiny default preset on it offline, `.write` makes another such dataset."""
    from dataset_builder.folder import open_dataset

    dataset = open_dataset(shared_folder("planted", write_planted_cohort) / "planted")
    flags = "--text_extractor scratch --config_overrides hidden_size=32,intermediate_size=32 --least_steps 0"
    flags += " --num_train_epochs 8 --learning_rate 0.01 --disable_tqdm true"
    return SimpleNamespace(dataset=dataset, flags=flags.split(), write=write_planted_cohort)


@pytest.fixture(scope="session")
def planted_model(shared_folder, planted):
    from training.arguments import training_arguments
    from training.train import train

    def fill(out):
        train(training_arguments(dataset=planted.dataset.root, output_dir=out, extra=planted.flags))

    return shared_folder("planted-model", fill)
