"""The presets, trained on a cohort whose marker and risk are planted in its bags."""

import json

import pytest
import torch
from transformers import AutoModel, AutoProcessor, pipeline

from training.arguments import training_arguments
from training.metrics import survival
from training.metrics.statistic import unweighted
from training.recipes.mil import MILRecipe
from training.train import train
from w2t_hf.bags import Bag
from w2t_hf.checkpoint import TRAINING_RECORD, Checkpoint

BRIEF = "--learning_rate 0.008 --num_train_epochs 2 --least_steps 30"
MARKER, SURVIVAL = "What is the marker?", "What is the survival time?"


def arguments(planted, folder, preset, *flags, **options):
    extra = [*BRIEF.split() * (preset != "linear"), "--disable_tqdm", "true", *flags]
    return training_arguments(dataset=planted.dataset.root, output_dir=folder, preset=preset, extra=extra, **options)


@pytest.fixture(scope="module")
def trained(planted, shared_folder):
    return lambda preset: shared_folder(f"baseline-{preset}", lambda out: train(arguments(planted, out, preset)))


@pytest.fixture
def bag(planted):
    return planted.dataset.load_bag(planted.dataset.rows("test")[0]["bags"])


@pytest.mark.parametrize("preset", ["linear", "max-pooling", "abmil", "clam-sb", "transmil"])
def test_each_preset_learns_the_label_and_the_censored_risk(preset, trained, planted):
    checkpoint, rows = Checkpoint.load(trained(preset)), planted.dataset.rows("test")
    answers = checkpoint.answer([planted.dataset.load_bag(row["bags"]) for row in rows], [[row] for row in rows])
    asked = {
        task: [(row, answer) for row, (answer,) in zip(rows, answers, strict=True) if row["task"] == task]
        for task in ("choice", "marker", "survival")
    }
    assert {answer for _, answer in asked["choice"]} == {None}
    assert sum(answer["answer"] == row["answer"] for row, answer in asked["marker"]) >= 0.85 * len(asked["marker"])
    outcomes = [(answer["risk"], row["time"], row["event"]) for row, answer in asked["survival"]]
    assert unweighted(survival.c_index(*zip(*outcomes, strict=True)), len(outcomes))["c_index"] > 0.7
    best, *_, worst = sorted((answer for _, answer in asked["survival"]), key=lambda answer: answer["risk"])
    curve = list(worst["survival"].values())
    assert curve == sorted(curve, reverse=True) and curve[-1] < 0.5 < min(best["survival"].values())
    assert f"about {worst['median_days']} days" in worst["answer"] and best["median_days"] is None


def test_it_loads_through_the_auto_classes_and_knows_only_its_own_questions(trained, planted, bag):
    folder = trained("abmil")
    logits = AutoModel.from_pretrained(folder)(**AutoProcessor.from_pretrained(folder)(bag))["marker"]
    ask = pipeline("slide-question-answering", model=str(folder))
    answer = ask(bag, question=planted.dataset.tasks["marker"].questions[-1].upper())
    assert list(answer["probabilities"].values()) == pytest.approx(logits[0].softmax(0).tolist())
    closed = ask(bag, question=MARKER, choices=["positive", "negative"])
    assert closed["probabilities"]["positive"] == pytest.approx(answer["probabilities"]["Positive"])
    for question, choices in [("What is the grade?", None), (MARKER, ["weak", "Positive"]), (SURVIVAL, ["1", "2"])]:
        with pytest.raises(ValueError, match="cannot answer .* Its tasks are: marker, survival"):
            ask(bag, question=question, choices=choices)
    with pytest.raises(ValueError, match="features 3 wide"):
        ask(Bag(bag.features[:, :3], provenance=bag.provenance), question=MARKER)


def test_the_instance_loss_changes_what_clam_learns(trained):
    plain, clustered = (Checkpoint.load(trained(preset)).model.networks for preset in ("abmil", "clam-sb"))
    for one, other in zip(plain, clustered, strict=True):
        assert (one.embed[0].weight - other.embed[0].weight).abs().max() > 0.02


def test_a_run_stopped_between_tasks_resumes_to_the_same_weights(trained, planted, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MILRecipe, "risks", stop)
        train(arguments(planted, tmp_path, "clam-sb"))
    assert (
        Checkpoint.load(train(arguments(planted, tmp_path, "clam-sb"))).hash == Checkpoint.load(trained("clam-sb")).hash
    )


def test_large_bags_get_small_batches(planted, tmp_path):
    flags = ["--config_overrides", "hidden_size=4,batch_patches=20", "--least_steps", "0", "--num_train_epochs", "1"]
    history = json.loads((train(arguments(planted, tmp_path, "max-pooling", *flags)) / TRAINING_RECORD).read_bytes())
    # 54 patients of about six patches each, three to a batch.
    assert history["history"]["marker"][-1]["step"] == 18


def test_a_control_without_slides_answers_alike_for_every_slide(planted, tmp_path):
    checkpoint = Checkpoint.load(train(arguments(planted, tmp_path, "linear", without_slides=True)))
    one, other = checkpoint.answer(list(torch.randn(2, 5, 16)), [[{"question": MARKER}, {"question": SURVIVAL}]] * 2)
    assert one == other and one[0]["score"] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("preset", ["linear", "clam-sb"])
def test_a_cohort_with_no_event_and_one_class_still_gives_probabilities(preset, planted, tmp_path, bag):
    rows = [row | {"event": False} for row in planted.dataset.rows("train")[:24] if row["answer"] != "Positive"]
    folder = train(arguments(planted, tmp_path, preset, "--least_steps", "0"), train_rows=rows, validation_rows=[])
    marker, outlook = Checkpoint.load(folder).ask(bag, [{"question": MARKER}, {"question": SURVIVAL}])
    assert marker["answer"] == "Negative" and set(outlook["survival"].values()) == {1.0}


@pytest.mark.parametrize(
    ("preset", "flag", "message"),
    [
        ("transmil", "--config_overrides=hidden_size=30", "multiple of heads"),
        ("clam-sb", "--config_overrides=pooling=max", "needs pooling=attention"),
        ("abmil", "--resume_from_checkpoint=elsewhere", "Each task has its own checkpoints"),
    ],
)
def test_settings_that_cannot_work_are_refused(preset, flag, message, planted, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(arguments(planted, tmp_path, preset, flag))
