import csv
from types import SimpleNamespace

import pytest
import torch

from dataset_builder.build import build_dataset
from training.arguments import training_arguments
from training.tokenization import train_tokenizer
from training.train import train
from w2t_hf.bags import Bag, Provenance, save_bag

CAPTIONS = {
    "normal": "Unremarkable mucosa. No dysplasia.",
    "hyperplasia": "Hyperplastic polyp. No dysplasia.",
    "adenocarcinoma": "Invasive adenocarcinoma of the colon, with necrosis.",
}


@pytest.fixture(scope="package", autouse=True)
def states_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("assets")
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", folder)
        yield folder


@pytest.fixture(scope="package")
def cohort(tmp_path_factory, states_folder):
    """36 patients whose bags show their class, and tiny random text models in the place of pretrained ones."""
    from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

    root, table = tmp_path_factory.mktemp("captioning"), []
    torch.manual_seed(0)
    for number in range(36):
        label = list(CAPTIONS)[number % 3]
        features = torch.randn(2 + number % 5, 8) + 8 * torch.eye(8)[number % 3]
        save_bag(Bag(features, provenance=Provenance("test-encoder")), root / "bags" / f"p{number}.safetensors")
        split = "train" if number < 27 else "validation" if number < 30 else "test"
        table.append([f"p{number}", CAPTIONS[label] + " Mr Quixote." * (number == 0), label, split])

    def build(name, rows):
        with (root / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["id", "caption", "label", "split"], *rows])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("dataset_builder.card.draw_overview", lambda *_, **__: None)
            return build_dataset(captions=root / f"{name}.csv", bags=root / "bags", out=root / name).dataset

    tokenizer, _ = train_tokenizer(list(CAPTIONS.values()) * 3)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    models = {
        "gpt": GPT2LMHeadModel(GPT2Config(**sizes, n_positions=40, bos_token_id=1, eos_token_id=2)),
        "bert": BertModel(BertConfig(**sizes, intermediate_size=16, initializer_range=0.3)),
    }
    for name, model in models.items():
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    dataset = build("dataset", table)

    def flags(settings="", epochs=10):
        small = f"language_model={root / 'gpt'},hidden_size=32,decoder_layers=1,embedding_size=4,matching_epochs=1"
        return [
            *("--text_extractor", str(root / "bert"), "--config_overrides", f"{small},{settings}", "--disable_tqdm=1"),
            *("--num_train_epochs", "1", "--least_steps", str(6 * epochs), "--learning_rate", "1e-2"),
        ]

    def fit(name, settings="", *, epochs=1, data=dataset, extra=()):
        options = {"dataset": data.root, "output_dir": root / name, "preset": "captioner"}
        return train(training_arguments(**options, extra=[*flags(settings, epochs), *extra]))

    return SimpleNamespace(root=root, dataset=dataset, table=table, build=build, flags=flags, fit=fit, said=CAPTIONS)


@pytest.fixture(scope="package")
def trained(cohort):
    return cohort.fit("model", epochs=12)
