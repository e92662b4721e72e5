"""Reads the diagnosis that a caption states, by rules over a lexicon that knows negation."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from dataset_builder.lexicon import Lexicon
from w2t_hf.tables import column_key, read_text

SHIPPED = Path(__file__).with_name("diagnoses")
_HOW = 'It needs rules = [["label", "term", "no term"], ...], and may have a [terms] table of term = ["synonym", ...].'


class DiagnosisReader:
    """A rule is a label and then terms. The first whose terms are all stated wins; "no X" asks that X be denied."""

    def __init__(self, rules: Sequence[Sequence[str]], terms: Mapping[str, Sequence[str]]) -> None:
        self._rules = [
            (column_key(label), {(term.removeprefix("no "), term.startswith("no ")) for term in needed})
            for label, *needed in rules
        ]
        self.labels = {label for label, _ in self._rules}
        self._lexicon = Lexicon(
            {term: terms.get(term, ()) for _, needed in self._rules for term, _ in needed} | {**terms}
        )

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            content = tomllib.loads(read_text(Path(path)))
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{path} is not valid TOML: {error}. {_HOW}") from None
        rules, terms = content.pop("rules", None), content.pop("terms", {})
        is_shaped = rules and isinstance(rules, list) and isinstance(terms, dict) and not content
        if not is_shaped or not all(map(_are_texts, [*rules, *terms.values()])) or min(map(len, rules)) < 2:
            raise ValueError(f"{path} is not a file of diagnosis rules. {_HOW}")
        return cls(rules, terms)

    @classmethod
    def for_labels(cls, labels: Iterable[str], path: str | Path | None = None) -> Self:
        """The rules in `path`; or the shipped ones that know every label; or else each label as its own term."""
        names = {column_key(label): label for label in labels}
        if path is not None:
            reader = cls.load(path)
            if unknown := names.keys() - reader.labels:
                raise ValueError(f"{path} has no rule for the label {names[min(unknown)]!r}. Add one.")
            return reader
        shipped = (cls.load(file) for file in sorted(SHIPPED.glob("*.toml")))
        literal = [[label, label] for label in sorted(names.values(), key=lambda label: (-len(label), label))]
        return next((reader for reader in shipped if names.keys() <= reader.labels), None) or cls(literal, {})

    def read(self, caption: str) -> str | None:
        """The label, as `column_key` spells it."""
        findings = self._lexicon.findings(caption)
        return next((label for label, needed in self._rules if needed <= findings), None)


def _are_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)
