"""The dataset card. Its header tells `load_dataset` where the rows are."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from dataset_builder.changes import CHANGES_FILE
from dataset_builder.figure import draw_overview
from dataset_builder.pairs import Pair
from dataset_builder.report import BuildReport, describe
from w2t_hf.files import write_text

FIGURE_FILE = "overview.png"


def write_card(folder: Path, report: BuildReport, pairs: Sequence[Pair]) -> None:
    draw_overview(folder / FIGURE_FILE, pairs, synthetic=report.dataset.synthetic)
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"text": _as_text, "number": "{:,}".format, "describe": describe}
    template = environment.from_string(Path(__file__).with_name("card.jinja").read_text(encoding="utf-8"))
    origins = Counter(pair.origin or "" for pair in pairs).most_common()
    card = template.render(
        report=report,
        dataset=report.dataset,
        origins=origins,
        model_written=sum(count for origin, count in origins if "model-written" in origin),
        figure=FIGURE_FILE,
        changes_file=CHANGES_FILE,
    )
    write_text(folder / "README.md", card)


def _as_text(value: object) -> str:
    """Users' words are never Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))
