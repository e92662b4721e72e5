"""Round trips through the real client and a server on this machine."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

HERE = Path(__file__).parent
server = SimpleNamespace(**runpy.run_path(str(HERE / "loopback_hub.py")))
USERS_FILES = ("notes.md", "results.json", "analysis.py", "bags/mine.safetensors", "question_tokenizer/notes.txt")


def use_the_hub(folder, planted, planted_model):
    shutil.copytree(planted_model, folder / "model")
    shutil.copytree(planted.dataset.root, folder / "planted")
    planted.write(folder / "larger", patients=110, seed=3, first=50)
    for path in (folder / owner / name for owner in ("model", "planted") for name in USERS_FILES):
        path.parent.mkdir(exist_ok=True)
        path.write_text("CONFIDENTIAL")
    with server.LoopbackHub(folder / "hub") as hub:
        for repo, private in {"models/me/open": False, "datasets/me/open": False, "models/me/thesis": True}.items():
            hub.private[repo], hub.commits[repo] = private, []
        (hub.root / "models/me/thesis").mkdir(parents=True)
        (hub.root / "models/me/thesis/config.json").write_text("{}")
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) and not name.lower().endswith("_proxy")
        }
        environment |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": server.WRITER, "OMP_NUM_THREADS": "1"}
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        try:
            for part in ("share", "bare"):
                done = subprocess.run(
                    [sys.executable, HERE / "client.py", part],
                    cwd=folder,
                    env=environment | {"HF_HOME": str(folder / f"home-{part}")},
                    capture_output=True,
                    text=True,
                )
                assert done.returncode == 0, done.stderr[-5000:]
        finally:
            hub.shutdown()
    (folder / "server.json").write_text(json.dumps({"private": hub.private, "commits": hub.commits}))


@pytest.fixture(scope="module")
def trip(shared_folder, planted, planted_model):
    folder = shared_folder("hub", lambda folder: use_the_hub(folder, planted, planted_model))
    share, bare, served = (json.loads((folder / f"{name}.json").read_text()) for name in ("share", "bare", "server"))
    assert share["other hosts"] == bare["other hosts"] == []
    return SimpleNamespace(folder=folder, models=folder / "hub/models/me", share=share, bare=bare, **served)


def test_a_checkpoint_comes_back_the_same_however_it_was_pushed(trip):
    assert len(trip.share["hashes"]) == 5 and len(set(trip.share["hashes"])) == 1
    local, downloaded = trip.share["answers"]
    assert local == downloaded


def test_it_answers_without_the_package(trip):
    assert trip.bare["module"].startswith("transformers_modules.")
    assert trip.bare["answer"] == trip.share["answers"][0]["answer"] == "Positive"


def test_a_dataset_comes_back_with_its_bags_and_none_of_the_version_before(trip, planted):
    assert trip.share["rows"] == [planted.dataset.rows("test")] * 2
    assert trip.share["bags"][0] == trip.share["bags"][1]
    for part in ("bags", "data"):
        assert sorted(os.listdir(trip.folder / "hub/datasets/me/data" / part)) == sorted(  # noqa: PTH208
            path.name for path in (planted.dataset.root / part).iterdir()
        )


def test_a_dataset_of_several_commits_has_rows_only_when_it_is_whole(trip):
    first, second, third, *_, last = trip.commits["datasets/me/data"]
    assert not any(name.startswith("data/") for name in first)
    assert all(name.startswith("data/") for name in second[-3:] + third[:3] + last[-3:])


def test_adapters_name_their_base_by_its_hub_id(trip):
    adapter, pushed, tuned, pushed_by_training = trip.share["adapters"]
    assert adapter == pushed != trip.share["hashes"][0] and tuned == pushed_by_training
    for name in ("adapter", "tuned"):
        config = json.loads((trip.models / name / "adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == "me/model"
    assert len(trip.commits["models/me/tuned"]) == 1
    assert str(trip.folder) in (trip.folder / "adapter/adapter_config.json").read_text()


def test_only_what_was_asked_for_is_public(trip):
    public = {repo for repo, is_private in trip.private.items() if not is_private}
    assert public == {"models/me/published", "models/me/published-processor", "models/me/open", "datasets/me/open"}
    assert trip.private["models/me/from-bare"]
    for way in ("command", "model", "config", "processor", "training", "dataset"):
        assert "is public" in trip.share[f"public: {way}"]
    assert trip.commits["models/me/open"] == trip.commits["datasets/me/open"] == []


def test_no_record_of_patients_file_of_the_users_or_local_path_goes_up(trip, planted_model):
    uploaded = [path for path in (trip.folder / "hub").rglob("*") if path.is_file()]
    assert len(uploaded) > 200
    assert not {"training_record.json", "changes.csv", "predictions.jsonl", ".w2t"} & {path.name for path in uploaded}
    for path in uploaded:
        secrets = [
            "CONFIDENTIAL",
            str(planted_model.parent),
            str(HERE.parents[1]),
            *["P00"] * (trip.models in path.parents and path.suffix != ".safetensors"),
        ]
        assert not [secret for secret in secrets if secret.encode() in path.read_bytes()], path


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("foreign", "w2t did not push it"),
        ("path", "README.md holds the local path"),
        ("reader", "may not write"),
        ("no token", "hf auth login"),
        ("training on a local base", "give --adapt_from its Hub id"),
        ("local base", "--base-model"),
        ("wrong base", "other weights"),
        ("adapter over its base", "w2t did not push it"),
        ("another's report", "not of the weights"),
    ],
)
def test_refusals_name_their_cause_and_come_before_any_training_or_upload(trip, step, cause):
    assert cause in trip.share[step]
    assert not (trip.folder / "never").exists()
    assert not trip.commits["models/me/thesis"] and not trip.commits.get("models/me/annotated")


def test_figures_reach_a_card_only_when_asked_for(trip, planted_model):
    metrics = json.loads((trip.folder / "report/metrics.json").read_text())
    own, majority = (
        f"{100 * one['marker_accuracy']['value']:.1f}" for one in (metrics, metrics["controls"]["majority"])
    )
    card = (trip.folder / "edited/README.md").read_text()
    (line,) = [line for line in card.splitlines() if line.startswith("| Marker: Accuracy")]
    assert f"**{own}**" in line and f"| {majority} \\* |" in line and "| Majority | Linear, no slide |" in card
    assert (trip.models / "model/README.md").read_text() == card
    plain = (planted_model / "README.md").read_text()
    assert (trip.folder / "model/README.md").read_text() == plain and "not been evaluated" in plain
    # In Python the weights may have changed since they were scored.
    assert (trip.models / "pushed/README.md").read_text() == plain
