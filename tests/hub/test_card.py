from dataclasses import replace

from huggingface_hub import ModelCard
from transformers import BertConfig, BertModel

from training.arguments import training_arguments
from training.model_card import write_model_card
from training.recipes.adapter import AdapterRecipe
from training.recipes.w2t import W2TRecipe
from training.tokenization import train_tokenizer
from training.train import train
from w2t_hf import Checkpoint


def test_a_card_inherits_terms_keeps_text_as_text_and_names_no_folder(planted, planted_model, tmp_path):
    base = Checkpoint.load(planted_model)
    base.save(tmp_path / "base")
    (extractor := tmp_path / "my-bert").mkdir()

    def card_of(recipe, terms, *flags):
        args = training_arguments(dataset="", output_dir=tmp_path / "out", extra=flags)
        dataset = replace(planted.dataset, terms=terms)
        write_model_card(tmp_path / "base", recipe(args, dataset, dataset.rows("train"), []), base.model)
        return ModelCard.load(tmp_path / "base/README.md")

    card = card_of(W2TRecipe, ["No <b>commercial</b> use."], "--text_extractor", str(extractor))
    assert "synthetic" in card.data.tags and "54 patients" in card.text and "| planted | 16 |" in card.text
    adapted = card_of(AdapterRecipe, ["Ours alone."], "--adapt_from", str(tmp_path / "base"))
    for text in (card.text, adapted.text):
        assert r"- No \<b\>commercial\</b\> use." in text and "my-bert" in text and str(tmp_path) not in text
    assert "- Ours alone." in adapted.text


def test_a_text_extractor_from_a_local_folder_leaves_no_path_to_upload(planted, tmp_path):
    tokenizer, _ = train_tokenizer(["what is the marker?"] * 3)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    for part in (tokenizer, BertModel(BertConfig(vocab_size=len(tokenizer), **sizes))):
        part.save_pretrained(tmp_path / "bert")
    flags = [*planted.flags, "--text_extractor", str(tmp_path / "bert"), "--max_steps", "1"]
    folder = train(
        training_arguments(dataset=planted.dataset.root, output_dir=tmp_path / "model", preset="paper", extra=flags)
    )
    Checkpoint.load(folder).save(tmp_path / "copy")
    files = [path for path in (tmp_path / "copy").rglob("*") if path.is_file()]
    assert [path.name for path in files if str(tmp_path).encode() in path.read_bytes()] == ["training_record.json"]


def test_the_demos_card_has_figures_beside_controls(demo_run):
    card = (demo_run / "model/README.md").read_text()
    assert "| Growth pattern: Accuracy | 20 |" in card and "| Swapped slides |" in card
