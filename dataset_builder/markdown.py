"""Renders the templates of dataset and model cards."""

import re
from pathlib import Path
from typing import Any

import jinja2


def render_markdown(template: Path, **values: Any) -> str:
    """The template has the filters `text` and `number`."""
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"text": _as_text, "number": "{:,}".format}
    return environment.from_string(template.read_text(encoding="utf-8")).render(values)


def _as_text(value: object) -> str:
    """Users' words are never Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))
