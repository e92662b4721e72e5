import pytest

from dataset_builder.build import build_dataset
from dataset_builder.synthetic import draw_slide
from training.arguments import training_arguments
from training.train import train
from w2t_hf import Checkpoint
from w2t_hf.tables import write_table

SMALL = "--config_overrides hidden_size=32,intermediate_size=32"
FLAGS = {
    "paper": f"{SMALL} --num_train_epochs 6 --learning_rate 0.003 --per_device_train_batch_size 8",
    "linear": "",
    "abmil": "--learning_rate 0.008 --num_train_epochs 2 --least_steps 30",
    "transmil": "--learning_rate 0.008 --num_train_epochs 2 --least_steps 30",
    "captioner-scratch": f"{SMALL} --text_extractor scratch --num_train_epochs 4 --least_steps 40",
}


@pytest.fixture(scope="session")
def demo(demo_run):
    return Checkpoint.load(demo_run / "model")


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """A slide that the demo's model never saw, and where its findings are."""
    path = tmp_path_factory.mktemp("drawn") / "case.tif"
    return path, draw_slide(path, {"growth_pattern": "glandular", "haemorrhage": "present"}, size=(1024, 512), seed=1)


@pytest.fixture(scope="session")
def model_of(planted, planted_model, shared_folder):
    """The folder of a small model of any preset, trained on the planted cohort."""

    def with_captions(folder):
        rows = [row for row in planted.dataset.rows() if row["question"] == "What is the grade?"]
        captions = [{"Id": row["patient_id"], "Caption": f"A carcinoma of {row['answer']}."} for row in rows]
        write_table(folder / "captions.csv", captions)
        build_dataset(bags=planted.dataset.root / "bags", captions=folder / "captions.csv", out=folder / "dataset")

    def find(preset):
        if preset == "default":
            return planted_model
        data = planted.dataset.root
        if preset.startswith("captioner"):
            data = shared_folder("explain-captions", with_captions) / "dataset"
        extra = [*FLAGS[preset].split(), "--disable_tqdm", "true"]
        return shared_folder(
            f"explain-{preset}",
            lambda out: train(training_arguments(dataset=data, output_dir=out, preset=preset, extra=extra)),
        )

    return find
