"""Prepares bags, questions, answers and options for W2T."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature

from .modeling_slide import IGNORED
from .processing_slide import SlideProcessor
from .terms import option_terms, text_terms


def plain_question(text: str) -> str:
    return " ".join(text.replace("_", " ").lower().split())


def pad_rows(rows: Sequence[Sequence[int]], fill: int) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), fill, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


class W2TProcessor(SlideProcessor):
    """`tokenizer` spells answers; `question_tokenizer` is the text extractor's, or the same one.

    `routed_tasks` lists the readout's tasks.
    """

    def __init__(
        self,
        tokenizer: Any,
        question_tokenizer: Any,
        feature_dim: int = 1024,
        provenance: dict[str, Any] | None = None,
        max_patches: int = 1_000_000,
        wordings: dict[str, list[str]] | None = None,
        routed_tasks: list[str] | None = None,
    ) -> None:
        self.routed_tasks = routed_tasks or []
        super().__init__(
            feature_dim, provenance, max_patches, wordings, tokenizer=tokenizer, question_tokenizer=question_tokenizer
        )

    def __call__(  # type: ignore[override]
        self,
        bags: Any = None,
        text: str | Sequence[str] | Sequence[Sequence[str]] = (),
        answers: Sequence[str] | None = None,
        return_tensors: str = "pt",
    ) -> BatchFeature:
        """Give one bag with any number of questions, or several bags with one question or one list of them each.

        A bag is a `Bag`, a path or a tensor. With `answers`, one per question, the result also holds `labels`.
        Without `bags`, it holds the questions alone, for `generate(slides=...)`.
        """
        if return_tensors != "pt":
            raise ValueError('This processor returns PyTorch tensors only: use return_tensors="pt".')
        given = [] if bags is None else self.as_list(bags)
        texts = [text] * max(len(given), 1) if isinstance(text, str) else text
        groups = [[group] if isinstance(group, str) else list(group) for group in texts]
        if len(given) <= 1 and all(isinstance(group, str) for group in texts):
            groups = [[question for group in groups for question in group]]
        if given and len(groups) != len(given):
            raise ValueError(f"{len(given)} bags came with {len(groups)} texts. Give each bag one question or a list.")

        # A bag that is given twice is still encoded once.
        keys = [str(bag) if isinstance(bag, str | PathLike) else id(bag) for bag in given]
        distinct = dict(zip(keys, given, strict=True))
        places = [list(distinct).index(key) for key in keys] or range(len(groups))
        questions = [question for group in groups for question in group]
        slide_index = [place for place, group in zip(places, groups, strict=True) for _ in group]
        inputs = self.encode_questions(questions, slide_index, [self.task_of(question) for question in questions])
        if answers is None:
            inputs["input_ids"] = torch.full((len(questions), 1), self.tokenizer.bos_token_id)
        elif isinstance(answers, str) or len(answers) != len(questions):
            raise ValueError(f"`answers` must be a list with one answer for each of the {len(questions)} questions.")
        else:
            inputs.update(self.teacher_force(self.spell(answers)))
        return BatchFeature({**inputs, **(self.encode_bags(list(distinct.values())) if given else {})})

    def check_question(self, question: Mapping[str, Any]) -> None:
        super().check_question(question)
        self.encode_texts([question["question"], *(question.get("choices") or ())])

    def encode_texts(self, texts: Sequence[str]) -> tuple[Tensor, Tensor, Tensor]:
        """Token ids, their mask and hashed words, for the text extractor and the readout."""
        rows = self.question_tokenizer([plain_question(text) for text in texts], split_special_tokens=True)["input_ids"]
        if (longest := max(map(len, rows))) > (limit := self.question_tokenizer.model_max_length):
            raise ValueError(f"A question or option has {longest} tokens; the text extractor's limit is {limit}.")
        ids = pad_rows(rows, -1)
        return ids.clamp(min=0), ids >= 0, pad_rows([text_terms(text) for text in texts], 0)

    def encode_questions(
        self, questions: Sequence[str], slide_index: Sequence[int], tasks: Sequence[str | None]
    ) -> BatchFeature:
        if not questions:
            raise ValueError("No question was given.")
        ids, mask, terms = self.encode_texts(questions)
        # -1 leaves the choice to the readout; one past its tasks is a known task that it does not answer.
        places = {None: -1} | {task: place for place, task in enumerate(self.routed_tasks)}
        routes = torch.tensor([places.get(task, len(self.routed_tasks)) for task in tasks])
        encoded = {"question_ids": ids, "question_mask": mask, "question_terms": terms, "routes": routes}
        return BatchFeature({"slide_index": torch.tensor(slide_index), **encoded})

    def spell(self, answers: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(answers), add_special_tokens=False, split_special_tokens=True)["input_ids"]

    def teacher_force(self, answers: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        start, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        return {
            "input_ids": pad_rows([[start, *answer] for answer in answers], self.tokenizer.pad_token_id),
            "labels": pad_rows([[*answer, end] for answer in answers], IGNORED),
        }

    def encode_options(self, questions: Sequence[str], choices: Mapping[int, Sequence[str]]) -> BatchFeature:
        """One row per option. `choices` maps a question's index to its options."""
        owners = [index for index, options in choices.items() for _ in options]
        texts = [option for options in choices.values() for option in options]
        term_ids, term_values, counts = [], [], []
        for owner, text in zip(owners, texts, strict=True):
            ids, values = option_terms(questions[owner], text)
            term_ids.append(np.array(ids, dtype=np.int64))
            term_values.append(np.array(values, dtype=np.float32))
            counts.append(len(ids))
        return BatchFeature(
            {
                "question_index": torch.tensor(owners),
                **self.teacher_force(self.spell(texts)),
                **dict(zip(("text_ids", "text_mask", "text_terms"), self.encode_texts(texts), strict=True)),
                "term_ids": torch.from_numpy(np.concatenate(term_ids)),
                "term_values": torch.from_numpy(np.concatenate(term_values)),
                "term_option": torch.repeat_interleave(torch.tensor(counts)),
            }
        )
