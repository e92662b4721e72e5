"""What each ingredient of the default preset is worth: one cross-validation for each thing taken away.

python benchmarks/ablation.py --dataset wsi-vqa --folds folds.csv --out DIR
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from training.crossval import crossval
from training.readout import findings, fitting, options
from w2t_hf.models.readout import GENERAL_FINDINGS

FIGURES = [
    "choice_accuracy",
    "histological_type_auroc",
    "progesterone_receptor_auroc",
    "her2_auroc",
    "survival_c_index",
]
# Rows that change the readout leave the decoder untrained, and are read against "readout alone".
READOUT_ALONE = ["--max_steps", "1", "--least_steps", "0", "--config_overrides", "hidden_size=8,intermediate_size=8"]


def general_findings_only(recipe, rows, found, decoded, fit=fitting._fit_options):
    found[:, GENERAL_FINDINGS:] = 0
    fit(recipe, rows, found, decoded)


VARIANTS = {
    "readout alone": (READOUT_ALONE, []),
    "the mean as the only view": (
        READOUT_ALONE,
        [patch.dict(findings.VIEW_PRIORS, dict.fromkeys(["spread", "peak", "rare", "size"], 1e-9))],
    ),
    "options do not follow the slide": (READOUT_ALONE, [patch.dict(options.SLIDE_KINDS, clear=True)]),
    "options do not follow the open tasks": (
        READOUT_ALONE,
        [patch.object(fitting, "_fit_options", general_findings_only)],
    ),
    "no lasso on the options": (
        READOUT_ALONE,
        [patch.dict(options.SLIDE_KINDS, {kind: (fewest, 1e-6) for kind, (fewest, _) in options.SLIDE_KINDS.items()})],
    ),
    "no pretrained text extractor": ([*READOUT_ALONE, "--text_extractor", "scratch"], []),
    "decoder alone": (["--config_overrides", "readout=false"], []),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="wsi-vqa")
    parser.add_argument("--folds")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    print("| Variant |", " | ".join(FIGURES), "|\n|" + "---|" * (len(FIGURES) + 1))
    for name, (flags, patches) in VARIANTS.items():
        with ExitStack() as stack:
            for change in [*patches, patch.object(fitting, "DECODER_SHARES", [0])]:
                stack.enter_context(change)
            out = arguments.out / name.replace(" ", "-")
            metrics = crossval(
                arguments.dataset, out=out, folds=arguments.folds, quick=True, extra=[*flags, "--disable_tqdm", "true"]
            )
        values = [metrics[figure]["value"] for figure in FIGURES]
        print(
            f"| {name} |",
            " | ".join("absent" if value is None else f"{100 * value:.1f}" for value in values),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
