"""Fits the whole readout of a W2T whose decoder is trained."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from training.readout.findings import Design, cumulative_hazard, fit_label, fit_survival
from training.readout.options import ClosedQuestions, fit_evidence, fit_wording
from training.readout.pieces import Pieces
from training.readout.scope import fit_familiarity, fit_novelty, fit_router
from training.readout.topics import recurring_answers
from training.statistics import SlideStatistics
from training.trainer import Row
from w2t_hf.models.readout import GENERAL_FINDINGS, Options

if TYPE_CHECKING:
    from training.recipes.w2t import W2TRecipe

# A hundred patients give a few nats of validation log-likelihood by chance.
LEAST_GAIN = 3.0
DECODER_SHARES, SHARPNESSES = (0, 0.1, 0.2, 0.35, 0.5, 0.75, 1), (1, 0.85, 0.7, 0.5)
# A faint signal needs the first. Where the slide plainly decides the options, validation picks the second.
EVIDENCE_FREEDOMS = (1.0, 8.0)
QUESTIONS_PER_PIECE = 4096
# Enough to show which questions are familiar.
MOST_FAMILIAR_QUESTIONS = 20_000


def fit_readout(recipe: "W2TRecipe", statistics: SlideStatistics) -> None:
    """Validation patients first weigh the readout against the decoder. The readout then learns from them too."""
    model, rows = recipe.model, recipe.train_rows + recipe.validation_rows
    decoded = _decoder_scores(recipe)
    readout = model.readout.cpu()
    summaries = torch.stack(list(statistics.summaries.values()))
    places = {patient: place for place, patient in enumerate(statistics.summaries)}
    findings = _fit_findings(recipe, summaries, places, decoded)
    if closed := [row for row in rows if row["choices"]]:
        _fit_options(recipe, closed, findings[[places[row["patient_id"]] for row in closed]], decoded)
    else:
        # With no closed question to learn from, options are ranked by the decoder.
        readout.option_blend.copy_(torch.tensor([0.0, 1.0]))

    def read(texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        return _read_texts(recipe, texts)

    tasks = [recipe.readout_tasks[name] for name in readout.tasks]
    others = {row["question"]: row["answer"] for row in rows if row["task"] not in readout.tasks}
    fit_router(readout, read, tasks, others)
    familiar = list(others)[:: 1 + len(others) // MOST_FAMILIAR_QUESTIONS]
    fit_familiarity(readout, read([*familiar, *(question for task in tasks for question in task.questions)])[0])
    fit_novelty(readout, summaries)
    readout.to(model.device)


def clear_winner(candidates: Sequence[Tensor], right: Tensor, *, standard_errors: float) -> int:
    """Which logits best explain the validation answers. The first stands unless another beats it beyond chance."""
    if not len(right):
        return 0
    losses = torch.stack([cross_entropy(logits, right, reduction="none") for logits in candidates])
    gains = losses[0] - losses
    assured = gains.sum(1) - standard_errors * gains.std(1, correction=0) * len(right) ** 0.5
    return int(assured.argmax()) if assured.max() > LEAST_GAIN else 0


def blend(direct: Tensor, decoded: Tensor, right: Tensor) -> Tensor:
    """The weights of the readout's and the decoder's logits."""
    weights = [(sharp * (1.0 - share), sharp * share) for share, sharp in product(DECODER_SHARES, SHARPNESSES)]
    # There are many candidates and the decoder is noisy, so one of them often wins by luck.
    best = clear_winner([ours * direct + its * decoded for ours, its in weights], right, standard_errors=2)
    return torch.tensor(weights[best])


@torch.no_grad()
def _read_texts(recipe: "W2TRecipe", texts: Sequence[str]) -> tuple[Tensor, Tensor]:
    distinct = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    encoded = recipe.processor.encode_texts(list(distinct))
    pieces = zip(*(part.to(recipe.model.device).split(8192) for part in encoded), strict=True)
    meanings = torch.cat([recipe.model.meanings(*piece).cpu() for piece in pieces])
    order = [distinct[text] for text in texts]
    return meanings[order], encoded[2][order]


@torch.no_grad()
def _decoder_scores(recipe: "W2TRecipe") -> dict[int, Tensor]:
    """By `id(row)`, the decoder's log-likelihood of each option or label of the validation rows."""
    model, processor = recipe.model, recipe.processor
    scores: dict[int, Tensor] = {}
    rows = [row for row in recipe.validation_rows if recipe.is_decoder_target(row)]
    for patient in recipe.patients(rows, "Calibrating"):
        candidates = [
            processor.spell(row["choices"])
            if row["choices"]
            else [[token] for token in model.config.answer_tokens.get(row["task"], [])]
            for row in patient.rows
        ]
        if not any(candidates):
            continue
        batch = {name: tensor.to(model.device) for name, tensor in recipe.collate([patient]).items()}
        del batch["input_ids"], batch["labels"]
        counts = [len(own) for own in candidates]
        owners = torch.repeat_interleave(torch.tensor(counts, device=model.device))
        forced = processor.teacher_force([candidate for own in candidates for candidate in own])
        likelihoods = model.log_likelihoods(
            model.read(**batch, summarised=False), owners, *(tensor.to(model.device) for tensor in forced.values())
        )
        scores |= dict(zip(map(id, patient.rows), likelihoods.cpu().split(counts), strict=True))
    return scores


def _fit_findings(recipe: "W2TRecipe", summaries: Tensor, places: dict[str, int], decoded: dict[int, Tensor]) -> Tensor:
    """Returns each patient's findings as they would be had that patient been left out, as a new patient's are."""
    readout, design = recipe.model.readout, Design.of(summaries)
    # A readout that is being adapted keeps its predictions, and each task learns only what to add to them.
    readout.finding_bias += readout(design.mean) * readout.finding_scale
    readout.summary_mean.copy_(design.mean)
    readout.finding_weight[:, :GENERAL_FINDINGS] = design.projection @ design.general_weights()
    readout.finding_bias[:GENERAL_FINDINGS] = 0
    findings = readout(summaries)
    _fit_recurring(recipe, design, places, findings)
    for route, name in enumerate(readout.tasks):
        answers, columns = recipe.readout_tasks[name].answers, readout.columns[name]
        rows = [row for row in recipe.train_rows + recipe.validation_rows if row["task"] == name]
        if not (rows := [row for row in rows if not answers or row["answer"] in answers]):
            continue
        patients = torch.tensor([places[row["patient_id"]] for row in rows])
        if not answers:
            times, events = (torch.tensor([float(row[key]) for row in rows]) for key in ("time", "event"))
            fit = fit_survival(design, patients, findings[patients, columns], times, events)
            days = torch.tensor(readout.survival_days[name], dtype=torch.float32)
            hazard = cumulative_hazard(times, events, fit.left_out[:, 0] * fit.scale, days)
            readout.baseline_hazard[route, : len(days)] = hazard
        else:
            right = torch.tensor([answers.index(row["answer"]) for row in rows])
            fit = fit_label(design, patients, findings[patients, columns], right)
            held = [at for at, row in enumerate(rows) if id(row) in decoded]
            by_decoder = torch.stack([decoded[id(rows[at])] for at in held]) if held else torch.zeros(0, len(answers))
            readout.task_blend[route] = blend((fit.left_out * fit.scale + fit.bias)[held], by_decoder, right[held])
        readout.finding_scale[columns], readout.finding_bias[columns] = fit.scale, fit.bias
        readout.finding_weight[:, columns] += design.projection @ fit.weights
        findings[:, columns] += design.values @ fit.weights
        findings[patients, columns] = fit.left_out
    return findings


def _fit_recurring(recipe: "W2TRecipe", design: Design, places: dict[str, int], findings: Tensor) -> None:
    """A closed question that much of the cohort is asked gets findings of its own, in place of the least axes."""
    closed = (row for row in recipe.train_rows + recipe.validation_rows if row["choices"])
    if not (splits := recurring_answers(closed, fewest_patients=max(10, len(places) / 4))):
        return
    readout, (constant, *columns) = recipe.model.readout, range(GENERAL_FINDINGS - 1, GENERAL_FINDINGS // 4, -1)
    # Without a constant, strong evidence for the two ends of a scale would leave its middle never chosen.
    readout.finding_weight[:, constant], readout.finding_bias[constant], findings[:, constant] = 0, 1, 1
    for column, split in zip(columns, splits, strict=False):
        patients, target = torch.tensor([places[patient] for patient in split]), torch.tensor([*split.values()]).float()
        weights, left_out = design.regress(patients, torch.zeros_like(target), target, torch.ones_like(target))
        readout.finding_weight[:, column] = design.projection @ weights
        findings[:, column] = (design.values @ weights).index_copy(0, patients, left_out)


def _fit_options(recipe: "W2TRecipe", rows: list[Row], findings: Tensor, decoded: dict[int, Tensor]) -> None:
    readout, most_options = recipe.model.readout, max(len(row["choices"]) for row in rows)

    def read(start: int) -> ClosedQuestions:
        own = rows[start : start + QUESTIONS_PER_PIECE]
        questions, choices = ([row[key] for row in own] for key in ("question", "choices"))
        encoded: Any = recipe.processor.encode_options(questions, dict(enumerate(choices)))
        meanings, _ = _read_texts(recipe, [choice for options in choices for choice in options])
        terms = (encoded[name] for name in ("term_ids", "term_values", "term_option"))
        return ClosedQuestions(
            Options(encoded["question_index"], meanings, *terms),
            _read_texts(recipe, questions)[0],
            findings[start : start + len(own)].clone(),
            is_option=torch.arange(most_options) < torch.tensor(list(map(len, choices)))[:, None],
            right=torch.tensor([row["choices"].index(row["answer"]) for row in own]),
            is_validation=torch.tensor([id(row) in decoded for row in own]),
        )

    pieces = Pieces(map(read, range(0, len(rows), QUESTIONS_PER_PIECE)))
    freedom = _validate_options(readout, pieces, [decoded[id(row)] for row in rows if id(row) in decoded])
    fit_wording(readout, pieces, hold_out=False)
    fit_evidence(readout, pieces, freedom, hold_out=False)


def _validate_options(readout: Any, pieces: Pieces[ClosedQuestions], decoded: list[Tensor]) -> float:
    """Set the options' blend, and return how freely they may follow the slide. The fits made here are discarded."""
    readout.option_blend.copy_(torch.tensor([1.0, 0.0]))
    if not decoded:
        return EVIDENCE_FREEDOMS[0]

    def validation(values: Callable[[ClosedQuestions], Tensor]) -> Tensor:
        return torch.cat([values(closed)[closed.is_validation] for closed in pieces])

    def scores(closed: ClosedQuestions) -> Tensor:
        wording = readout.wording_scores(closed.options, closed.meanings)
        return closed.by_question(wording + readout.evidence_scores(closed.options, closed.findings))

    before, trials = {name: tensor.clone() for name, tensor in readout.state_dict().items()}, []
    fit_wording(readout, pieces, hold_out=True)
    for freedom in EVIDENCE_FREEDOMS:
        fit_evidence(readout, pieces, freedom, hold_out=True)
        trials.append(validation(scores))
    readout.load_state_dict(before)
    right, is_option = validation(lambda closed: closed.right), validation(lambda closed: closed.is_option)
    best = clear_winner(trials, right, standard_errors=0)
    by_decoder = torch.full(is_option.shape, -1e4).masked_scatter(is_option, torch.cat(decoded))
    readout.option_blend.copy_(blend(trials[best], by_decoder, right))
    return EVIDENCE_FREEDOMS[best]
