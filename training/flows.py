"""The whole flow, from slides or bags to a report: on a synthetic cohort, and on the WSI-VQA benchmark."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dataset_builder.build import build_dataset
from dataset_builder.download import BENCHMARK_TERMS, HIPT_BAG_TERMS, download_benchmark
from dataset_builder.folder import open_dataset
from dataset_builder.synthetic import DEMO_ENCODER, draw_cohort
from training.arguments import training_arguments
from training.evaluation import evaluate_checkpoint
from training.hub import push_trained
from training.train import train
from w2t_hf.files import claim_folder
from w2t_hf.slides import embed_slides

HIPT_BAGS: dict[str, Any] = {"bag_encoder": "hipt-4k", "mpp": 0.5, "patch_size": 4096}


@dataclass(frozen=True)
class Demo:
    metrics: dict[str, Any]
    model: Path
    # A held-out slide, and the rows that hold its true answers.
    slide: Path
    rows: list[dict[str, Any]]


def run_demo(out: Path, *, extra: Sequence[str] = ()) -> Demo:
    out = claim_folder(out, "demo")
    _step("Drawing synthetic slides")
    cohort = draw_cohort(out / "synthetic-cohort")
    _step(f"Embedding them with {DEMO_ENCODER}")
    if (summary := embed_slides([cohort.slides], out / "bags", encoder=DEMO_ENCODER)).failed:
        raise OSError(str(summary))
    _step("Building the dataset")
    print(
        build_dataset(qa=[cohort.qa], bags=out / "bags", manifest=cohort.manifest, out=out / "wsi-vqa", synthetic=True)
    )
    metrics = _train_and_evaluate(out, "default", extra, meteor=False)
    rows = open_dataset(out / "wsi-vqa").rows("test")
    slide = next(cohort.slides.glob(f"{Path(rows[0]['bags'][0]).stem}.*"))
    return Demo(metrics, out / "model", slide, [row for row in rows if row["bags"] == rows[0]["bags"]])


def run_benchmark(
    out: Path,
    *,
    source: Path | None = None,
    bags: Path | None = None,
    preset: str = "default",
    dx1_only: bool = False,
    meteor: bool = True,
    extra: Sequence[str] = (),
    **bag_origin: Any,
) -> dict[str, Any]:
    """`bags` replaces the HIPT bags, and `bag_origin` declares their encoder, mpp and patch size."""
    if bags is None and any(bag_origin.values()):
        raise ValueError("--bag-encoder, --mpp and --patch-size describe your own --bags. Give --bags too.")
    # Wrong flags should stop the run before it downloads or builds.
    training_arguments(dataset="", output_dir=out / "model", preset=preset, extra=extra)
    needed = ("wsi-vqa", "clinical/biotab", *["hipt"] * (bags is None))
    if source is not None and (missing := [name for name in needed if not (source / name).is_dir()]):
        raise FileNotFoundError(f"{source} has no folder {missing[0]}. --from takes a folder with {', '.join(needed)}.")
    out = claim_folder(out, "benchmark run")
    if source is None:
        _step("Downloading the benchmark")
        source = download_benchmark(out / "data")
    _step("Building the dataset")
    report = build_dataset(
        qa=sorted((source / "wsi-vqa").glob("*.json")),
        bags=bags or source / "hipt",
        clinical=[source / "clinical" / "biotab"],
        out=out / "wsi-vqa",
        dx1_only=dx1_only,
        terms=[*BENCHMARK_TERMS, *[HIPT_BAG_TERMS] * (bags is None)],
        **(bag_origin if bags else HIPT_BAGS),
    )
    print(report)
    return _train_and_evaluate(out, preset, extra, meteor=meteor)


def _train_and_evaluate(out: Path, preset: str, extra: Sequence[str], *, meteor: bool) -> dict[str, Any]:
    _step(f"Training the {preset} preset")
    args = training_arguments(dataset=out / "wsi-vqa", output_dir=out / "model", preset=preset, extra=extra)
    model = train(args)
    _step("Scoring the test patients")
    metrics = evaluate_checkpoint(model, out / "wsi-vqa", out=out / "report", meteor=meteor, update_card=True)
    if args.push_to_hub and metrics:
        push_trained(args)  # Again, for the figures on its card.
    return metrics


def _step(text: str) -> None:
    print(f"\n== {text}", file=sys.stderr, flush=True)
