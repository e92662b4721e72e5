"""The format in which a model is asked to write questions, and the reading of what it wrote."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

LINE_STARTS = ("Question:", "Answer:", "Wrong:", "Wrong:", "Wrong:")
_LINE = re.compile(
    r"(?:[-*•#>]+ *|\d{1,2}[.)] *)*(?:"
    r"(?P<question>question|q)(?: ?\d+ ?[:.)]| ?:)"
    r"|(?P<answer>(?:correct |right |true )?answer|correct(?: option)?) ?:"
    r"|(?P<wrong>wrong|incorrect|false|distractor)(?: answer)?(?: ?\d)? ?:"
    r"|\(?(?P<letter>[a-f])[:.)](?= )"
    r") *",
    re.IGNORECASE,
)


@dataclass
class Draft:
    """A question as the model wrote it. Parts may be missing."""

    question: str
    answers: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    lettered: dict[str, str] = field(default_factory=dict)

    @property
    def options(self) -> tuple[str, ...]:
        return tuple(filter(None, self.lettered.values() if self.lettered else self.answers + self.wrong))

    @property
    def answer(self) -> str:
        """Empty unless there is exactly one. A letter stands for its option, and must agree with any text after it."""
        if len(self.answers) != 1:
            return ""
        answer = self.answers[0]
        marked = re.fullmatch(r"\(?([a-f])(?:[:.)] *(.*))?", answer, re.IGNORECASE)
        if marked and answer not in self.options and (option := self.lettered.get(marked[1].lower())):
            return option if (marked[2] or option).casefold().rstrip(".") == option.casefold().rstrip(".") else answer
        return answer


def format_reply(questions: Iterable[Sequence[str]]) -> str:
    """Each question is its text, its answer and three wrong answers."""
    return "\n".join(f"{start} {text}" for parts in questions for start, text in zip(LINE_STARTS, parts, strict=True))


def parse_reply(reply: str) -> list[Draft]:
    """Read our format, or the lettered options that models drift into. Markdown and chatter are ignored."""
    drafts: list[Draft] = []
    for raw in reply.splitlines():
        line = " ".join(raw.replace("**", "").split())
        label = _LINE.match(line)
        if not label:
            if drafts and not drafts[-1].question and not drafts[-1].options:
                drafts[-1].question = line  # Under a heading such as "Question 1:".
            elif numbered := re.fullmatch(r"\d{1,2}[.)] (.*\?)", line):
                drafts.append(Draft(numbered[1]))
            continue
        text = line[label.end() :]
        if label["question"]:
            drafts.append(Draft(text))
        elif drafts and label["answer"]:
            drafts[-1].answers.append(text)
        elif drafts and label["wrong"]:
            drafts[-1].wrong.append(text)
        elif drafts:
            # A letter that comes twice spoils the count of options, rather than replacing the first.
            letter = label["letter"].lower()
            drafts[-1].lettered[
                letter + "'" * len(drafts[-1].lettered) if letter in drafts[-1].lettered else letter
            ] = text
    return drafts
