"""The dataset card. Its header tells `load_dataset` where the rows are."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dataset_builder.changes import CHANGES_FILE
from dataset_builder.figure import draw_overview
from dataset_builder.markdown import render_markdown
from dataset_builder.pairs import Pair
from dataset_builder.report import BuildReport, describe
from w2t_hf.files import write_text

FIGURE_FILE = "overview.png"


def write_card(folder: Path, report: BuildReport, pairs: Sequence[Pair]) -> None:
    draw_overview(folder / FIGURE_FILE, pairs, synthetic=report.dataset.synthetic)
    origins = Counter(pair.origin or "" for pair in pairs).most_common()
    card = render_markdown(
        Path(__file__).with_suffix(".jinja"),
        describe=describe,
        report=report,
        dataset=report.dataset,
        origins=origins,
        model_written=sum(count for origin, count in origins if "model-written" in origin),
        figure=FIGURE_FILE,
        changes_file=CHANGES_FILE,
    )
    write_text(folder / "README.md", card)
