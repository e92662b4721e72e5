"""Fits the scores of options: first from their wording alone, then what the slide's findings add."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding_bag, pad

from training.readout.optimise import minimise
from training.readout.pieces import Pieces
from w2t_hf.models.readout import SLIDE_TERMS, Options
from w2t_hf.models.terms import BUCKETS_PER_KIND, TermKind

# How freely the meanings' three parts may be fitted: question by option, option alone, and their cosine.
PRODUCT_FREEDOM, OPTION_FREEDOM, COSINE_FREEDOM = 1.2, 1.0, 2.0
# For the kinds of term that may follow the slide: the fewest options that must hold one, and its group-lasso penalty.
SLIDE_KINDS = {TermKind.WORD: (10, 2.5), TermKind.WORD_PAIR: (20, 6.0)}


@dataclass
class ClosedQuestions:
    options: Options
    meanings: Tensor
    findings: Tensor
    # (questions, most options): which places hold an option, and each question's right place.
    is_option: Tensor
    right: Tensor
    is_validation: Tensor

    def by_question(self, scores: Tensor) -> Tensor:
        return torch.full(self.is_option.shape, -1e4).masked_scatter(self.is_option, scores)

    def loss(self, scores: Tensor, *, hold_out: bool) -> Tensor:
        chosen = ~(self.is_validation & hold_out)
        return cross_entropy(self.by_question(scores)[chosen], self.right[chosen], reduction="sum")


def count_terms(pieces: Pieces[ClosedQuestions]) -> tuple[Tensor, Tensor]:
    """The terms that occur, in order, and how many options hold each."""
    buckets = len(TermKind) * BUCKETS_PER_KIND
    counts = torch.zeros(buckets, dtype=torch.long)
    for closed in pieces:
        counts += closed.options.term_ids.bincount(minlength=buckets)
    return counts.nonzero()[:, 0], counts[counts > 0]


def fit_wording(readout: Any, pieces: Pieces[ClosedQuestions], *, hold_out: bool) -> None:
    """A ridge-penalised conditional logit, added to what the readout already knows."""
    terms, _ = count_terms(pieces)
    centre = torch.stack([closed.meanings.sum(0) for closed in pieces]).sum(0)
    width, centre = len(centre), centre / sum(len(closed.right) for closed in pieces)
    prepared = Pieces(
        (
            closed,
            readout.wording_scores(closed.options, closed.meanings),
            torch.searchsorted(terms, closed.options.term_ids),
        )
        for closed in pieces
    )

    def meaning_weight(product: Tensor, alone: Tensor, cosine: Tensor) -> Tensor:
        by_question = PRODUCT_FREEDOM * product + COSINE_FREEDOM * cosine * torch.eye(width)
        return torch.cat([by_question, (OPTION_FREEDOM * alone - PRODUCT_FREEDOM * centre @ product)[None]])

    def loss(by_term: Tensor, *meaning: Tensor) -> Iterator[Tensor]:
        for closed, known, places in prepared:
            scores = known + closed.options.sum_terms(by_term.index_select(0, places) * closed.options.term_values)
            scores = scores + closed.options.meaning_scores(closed.meanings, meaning_weight(*meaning))
            yield closed.loss(scores, hold_out=hold_out)
        yield from (weight.square().sum() / 2 for weight in (by_term, *meaning))

    by_term, *meaning = minimise(loss, terms.shape, (width, width), (width,), (), steps=25)
    readout.option_terms[terms] += by_term
    readout.option_meaning += meaning_weight(*meaning)


def fit_evidence(readout: Any, pieces: Pieces[ClosedQuestions], freedom: float, *, hold_out: bool) -> None:
    """Few terms have to do with the slide, so a group lasso picks them. A plain ridge would add noise to all."""
    terms, counts = count_terms(pieces)
    penalties = torch.zeros(len(terms))
    for kind, (fewest, penalty) in SLIDE_KINDS.items():
        penalties[(terms // BUCKETS_PER_KIND == kind) & (counts >= fewest)] = penalty
    eligible = (counts * (penalties > 0)).topk(min(SLIDE_TERMS, int((penalties > 0).sum()))).indices.sort().values
    if not len(eligible):
        return

    def prepare(closed: ClosedQuestions) -> tuple[ClosedQuestions, Tensor, Tensor]:
        options, unread = closed.options, torch.empty(0)
        is_used = torch.isin(options.term_ids, terms[eligible])
        used = Options(options.question_index, unread, unread, unread, options.term_option[is_used])
        rows = torch.searchsorted(terms[eligible], options.term_ids[is_used])
        return replace(closed, options=used, meanings=unread), readout.wording_scores(options, closed.meanings), rows

    prepared = Pieces(map(prepare, pieces))

    def loss(weight: Tensor) -> Iterator[Tensor]:
        for closed, wording, rows in prepared:
            # Adding up an option's weights first spares a copy of the findings for each of its terms.
            starts = torch.searchsorted(closed.options.term_option, torch.arange(len(wording)))
            by_option = embedding_bag(rows, weight, starts, mode="sum")
            evidence = (by_option * closed.findings[closed.options.question_index]).sum(1)
            yield closed.loss(wording + freedom * evidence, hold_out=hold_out)
        yield penalties[eligible] @ (weight.square().sum(1) + 1e-4).sqrt() + weight.square().sum()

    (weight,) = minimise(loss, (len(eligible), readout.slide_term_weight.shape[1]))
    spare = SLIDE_TERMS - len(eligible)
    readout.slide_term_ids.copy_(pad(terms[eligible], (spare, 0), value=-1))
    readout.slide_term_weight.copy_(pad(freedom * weight, (0, 0, spare, 0)))
