"""What each way of training leaves behind."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from dataset_builder.build import build_dataset
from training.arguments import training_arguments
from training.recipes.w2t import W2TRecipe
from training.train import train
from training.trainer import Patients
from w2t_hf.bags import Bag, save_bag
from w2t_hf.checkpoint import Checkpoint

BERT = "sentence-transformers/all-MiniLM-L6-v2"
TINY_PAPER = ["--config_overrides", "hidden_size=32,intermediate_size=32", "--disable_tqdm", "true"]
TINY_PAPER += ["--num_train_epochs", "1", "--per_device_train_batch_size", "8"]


def fit(dataset, out, *extra, **options):
    return Checkpoint.load(train(training_arguments(dataset=dataset.root, output_dir=out, extra=extra, **options)))


def accuracy(checkpoint, dataset, question):
    rows = [row for row in dataset.rows("test") if row["question"] == question]
    answers = [checkpoint.ask(dataset.load_bag(row["bags"]), [row])[0]["answer"] for row in rows]
    return sum(answer == row["answer"] for answer, row in zip(answers, rows, strict=True)) / len(rows)


def test_the_paper_preset_is_the_papers_model_and_optimiser(planted, tmp_path):
    arguments = training_arguments(dataset=planted.dataset.root, output_dir=tmp_path, preset="paper")
    model, _ = W2TRecipe(arguments, planted.dataset, planted.dataset.rows("train"), []).build()
    assert (arguments.learning_rate, arguments.weight_decay, arguments.amsgrad) == (1e-4, 5e-5, True)
    assert (len(model.encoder.layers), len(model.layers), model.lm_head.in_features) == (3, 3, 512)
    assert (model.encoder.dropout.p, model.generation_config.num_beams, model.readout) == (0.5, 3, None)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_text_extractor_is_frozen_or_tuned_by_lora_and_travels_with_the_checkpoint(planted, tmp_path, rank):
    flags = ["--text_extractor", BERT, "--extractor_lora_rank", str(rank), "--max_steps", "2"]
    checkpoint = fit(planted.dataset, tmp_path / "model", *TINY_PAPER, *flags, preset="paper")
    stored, original = checkpoint.model.extractor.model.state_dict(), AutoModel.from_pretrained(BERT).state_dict()
    assert stored.keys() == original.keys()
    changed = [name for name in original if not torch.equal(stored[name], original[name])]
    assert bool(changed) == bool(rank) and not any("embeddings" in name for name in changed)
    (answer,) = checkpoint.ask(torch.zeros(2, 16), [{"question": "What is the marker?"}])
    assert set(answer["probabilities"]) == {"Negative", "Positive"}


def test_the_tokenizer_learns_from_training_patients_only(planted, tmp_path):
    rows = planted.dataset.rows("train")
    others = [row | {"answer": "xanthogranuloma"} for row in planted.dataset.rows("validation")]
    arguments = training_arguments(dataset=planted.dataset.root, output_dir=tmp_path, extra=planted.flags)
    _, processor = W2TRecipe(arguments, planted.dataset, rows, others).build()
    tissue, unseen = processor.spell([" tissue", "xanthogranuloma"])
    assert len(tissue) == 1 and len(unseen) > 8 and processor.decode(unseen) == "xanthogranuloma"


def test_training_draws_a_new_wording_each_epoch(planted, tmp_path):
    rows = [row for row in planted.dataset.rows("train") if row["task"] == "marker"][:1]
    arguments = training_arguments(dataset=planted.dataset.root, output_dir=tmp_path, extra=planted.flags)
    recipe, patients, drawn = (
        W2TRecipe(arguments, planted.dataset, rows, []),
        Patients(planted.dataset, rows, seed=0),
        [],
    )
    recipe.model, recipe.processor = recipe.build()
    for patients.epoch in (0, 1, 2, 3, 0):
        drawn.append(str(recipe.collate([patients[0]])["question_ids"].tolist()))
    assert drawn[0] == drawn[-1] and len(set(drawn)) > 2


def test_without_slides_every_slide_gets_the_same_answer(planted, tmp_path):
    blind = fit(planted.dataset, tmp_path / "model", *planted.flags, "--num_train_epochs", "1", without_slides=True)
    questions = [
        {"question": "What is the marker?"},
        {"question": "What is the grade?", "choices": ["grade 1", "grade 3"]},
    ]
    assert blind.ask(torch.randn(5, 16), questions) == blind.ask(torch.randn(9, 16) + 3, questions)


def test_a_finished_model_is_kept_unless_overwriting_is_asked_for(w2t, planted, planted_model, tmp_path):
    folder = shutil.copytree(planted_model, tmp_path / "model")
    command, before = (
        ["train", "--dataset", planted.dataset.root, "--output_dir", folder, *planted.flags],
        Checkpoint.load(folder),
    )
    assert "already holds" in w2t(*command).err
    assert "num_train_epochs" in w2t(*command, "--num_train_epochs", 1, expect=1).err
    assert Checkpoint.load(folder).hash == before.hash
    w2t(*command, "--num_train_epochs", 1, "--overwrite_output_dir")
    assert Checkpoint.load(folder).hash != before.hash
    assert before.training_patients == {row["patient_id"] for row in planted.dataset.rows("train", "validation")}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--preset", "best"], "The presets are"),
        (["--epochs", "3"], "no option --epochs"),
        (["--config_overrides", "depth=3"], "no setting depth"),
    ],
)
def test_wrong_flags_are_named(w2t, planted, tmp_path, flags, cause):
    assert (
        cause in w2t("train", "--dataset", planted.dataset.root, "--output_dir", tmp_path / "m", *flags, expect=1).err
    )


def test_an_adapter_learns_a_new_cohort_and_saves_loads_and_merges(w2t, planted, planted_model, tmp_path):
    cohort = planted.write(tmp_path, seed=1, first=500, flipped=True)
    base = Checkpoint.load(shutil.copytree(planted_model, tmp_path / "base"))
    flags = [
        "--adapt_from",
        str(base.folder),
        "--learning_rate",
        "0.01",
        "--least_steps",
        "60",
        "--disable_tqdm",
        "true",
    ]
    adapted = fit(cohort, tmp_path / "adapter", *flags)
    assert accuracy(base, cohort, "What is the grade?") < 0.5 < 0.85 < accuracy(adapted, cohort, "What is the grade?")
    assert accuracy(adapted, cohort, "What is the marker?") > 0.9
    weights = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert all(re.search("lora_|readout|lm_head", name) for name in weights)
    assert not torch.equal(adapted.model.encoder.projection.weight, base.model.encoder.projection.weight)
    assert adapted.training_patients > base.training_patients

    w2t("merge", tmp_path / "adapter", "--out", tmp_path / "merged")
    shutil.rmtree(base.folder)
    assert Checkpoint.load(tmp_path / "merged").hash == adapted.hash
    with pytest.raises(FileNotFoundError, match="its base model"):
        Checkpoint.load(tmp_path / "adapter")


def test_the_default_finds_twenty_patches_in_ten_thousand_that_the_mean_cannot(tmp_path):
    random, pairs = torch.Generator().manual_seed(0), []
    needles = 6 * torch.nn.functional.normalize(torch.randn(2, 16, generator=random))
    for number in range(80):
        features = torch.randn(10_000, 16, generator=random)
        features[:20] += needles[number % 2]
        features += torch.randn(16, generator=random) - features.mean(0)
        save_bag(Bag(features), tmp_path / "bags" / f"P{number}.safetensors")
        split, answer = "test" if number >= 50 else "train", ["solid", "cystic"][number % 2]
        pairs.append(
            {"Id": f"P{number}", "Question": "What is the focus?", "Answer": answer, "Task": "focus", "Split": split}
        )
    (tmp_path / "qa.json").write_text(json.dumps(pairs))
    dataset = build_dataset(qa=[tmp_path / "qa.json"], bags=tmp_path / "bags", out=tmp_path / "needles").dataset
    flags = ["--text_extractor", "scratch", "--least_steps", "0", "--max_steps", "1", "--disable_tqdm", "true"]
    assert accuracy(fit(dataset, tmp_path / "model", *flags), dataset, "What is the focus?") >= 0.9
