"""Regenerates Table 1 of the WSI-VQA paper: the paper's model for each patch encoder and text extractor.

Usage: python benchmarks/paper_table_1.py --dataset wsi-vqa-resnet wsi-vqa-dino --out table-1 [flags of `w2t train`]

A rerun resumes. A row that cannot run is listed with its reason, and the exit status is then 1.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dataset_builder.folder import SlideDataset, open_dataset
from training.arguments import training_arguments
from training.evaluation import evaluate_checkpoint
from training.scoring.table import percent
from training.train import train
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.files import claim_folder, write_text

COLUMNS = {
    "bleu_1": "BLEU-1",
    "bleu_4": "BLEU-4",
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "choice_accuracy": "Accuracy",
    "fact_ent": "Fact_ent",
}
LEGEND = "Percent, on the test split. Each cell is the strict figure, then in brackets that of the released rules."


def train_and_score(data: SlideDataset, extractor: str, folder: Path, flags: list[str], meteor: bool) -> dict[str, Any]:
    # Last, so that no flag can make a row other than it says.
    extra = [*flags, "--preset=paper", f"--text_extractor={extractor}", f"--output_dir={folder / 'model'}"]
    model = train(training_arguments(dataset=data.root, output_dir=folder / "model", preset="paper", extra=extra))
    if (stored := folder / "report" / "metrics.json").is_file():
        metrics = json.loads(stored.read_bytes())
        is_whole = not meteor or "absent" not in metrics["meteor"]
        if is_whole and metrics["about"]["checkpoint"] == Checkpoint.load(model).hash:
            return metrics
    return evaluate_checkpoint(model, data, out=stored.parent, meteor=meteor)


def cells(metrics: dict[str, Any]) -> list[str]:
    strict, released = (
        [percent(figures.get(key, {}).get("value")) for key in COLUMNS] for figures in (metrics, metrics["released"])
    )
    return [f"{ours} ({theirs})" for ours, theirs in zip(strict, released, strict=True)]


def markdown(rows: list[list[str]]) -> list[str]:
    header = ["Dataset", "Patch encoder", "Text extractor", *COLUMNS.values()]
    table = [header, ["---"] * len(header), *rows]
    return ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in table]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--dataset", nargs="+", action="extend", required=True, help="one for each patch encoder")
    parser.add_argument("--text_extractor", "--text-extractor", nargs="+", action="extend", help="default: the paper's")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the models, reports and table.md")
    parser.add_argument("--no-meteor", action="store_true", help="skip METEOR, which needs Java")
    given, flags = parser.parse_known_args(arguments)
    extractors = dict.fromkeys(given.text_extractor or ["pubmedbert", "bioclinicalbert", "scratch"])

    # Wrong flags and datasets stop the run before anything is trained.
    training_arguments(dataset="", output_dir=given.out, preset="paper", extra=flags)
    datasets = [open_dataset(name) for name in given.dataset]
    name, count = Counter(data.name for data in datasets).most_common(1)[0]
    if count > 1:
        raise ValueError(f"Two datasets are named {name}, and each names its rows and folder. Rename one.")
    for data in datasets:
        data.rows("test")
    out = claim_folder(given.out, "table of results")

    rows, failures = [], []
    for data, extractor in product(datasets, extractors):
        folder = out / quote(data.name, safe="") / quote(extractor, safe="")
        print(folder, file=sys.stderr)
        try:
            metrics = train_and_score(data, extractor, folder, flags, not given.no_meteor)
        except (OSError, ValueError) as error:
            failures.append(f"- Not run: {data.name} with {extractor}. {error}")
            continue
        label = data.name + " (synthetic data)" * data.synthetic
        rows.append([label, data.provenance.encoder or "unknown", extractor, *cells(metrics)])
    changed = f" Changes to the paper's preset: `{' '.join(flags)}`." if flags else ""
    text = "\n".join([*markdown(rows), "", LEGEND + changed, *failures])
    write_text(out / "table.md", text + "\n")
    print(text)
    return int(bool(failures))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError) as error:
        sys.exit(str(error))
