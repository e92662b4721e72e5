"""Commands that write, screen and review questions and captions. They stand under `w2t dataset`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option, echo

from w2t_cli.options import ManyValues

if TYPE_CHECKING:
    from dataset_builder.filters import Reject
    from dataset_builder.llm import LanguageModel
    from dataset_builder.pairs import Pair

app = typer.Typer()

_REPORTS = "A table of ids and texts, or a folder of .txt files named by id."
Questions = Annotated[list[Path], Argument(help="Files or folders of questions.")]
PairsOut = Annotated[Path, Option(help="The .json or .jsonl file to write.")]
Reports = Annotated[Path | None, Option(help=_REPORTS)]
IdColumn = Annotated[str | None, Option(help="The column of patient or slide ids.")]
TextColumn = Annotated[str | None, Option(help="The column of report texts.")]
Llm = Annotated[str, Option(help="A Hub id or folder to run on this machine, or the endpoint's name for a model.")]
Endpoint = Annotated[
    str | None, Option(help="Send the texts to this OpenAI-compatible address. Its key is read from W2T_API_KEY.")
]
Cache = Annotated[Path | None, Option(help="The folder of cached replies. Default: llm-cache, beside --out.")]
Workers = Annotated[int, Option(min=1, max=64, help="Requests to the endpoint at a time.")]
LexiconFile = Annotated[Path | None, Option(help="Entities and synonyms to use in place of the built-in ones.")]
Seed = Annotated[int, Option(help="Seeds every random choice.")]


@app.command("from-clinical", cls=ManyValues)
def from_clinical(
    tables: Annotated[list[Path], Argument(help="CSV, TSV or xlsx files, or folders of them.")],
    out: PairsOut,
    id_column: IdColumn = None,
    fields: Annotated[list[str] | None, Option(help="The columns or known fields to ask about.")] = None,
    time_column: Annotated[str | None, Option(help="The time to the event, or to the last contact.")] = None,
    event_column: Annotated[str | None, Option(help="Whether the event happened.")] = None,
    time_unit: Annotated[str | None, Option(help="days, weeks, months or years, unless the column says.")] = None,
    event_value: Annotated[str | None, Option(help="The value that means the event happened, if unclear.")] = None,
    tasks: Annotated[Path | None, Option(help="A TOML file with further question templates.")] = None,
) -> None:
    """Write open questions from clinical tables. TCGA's formats need no options."""
    from dataset_builder.clinical import read_clinical
    from dataset_builder.clinical.questions import clinical_pairs
    from dataset_builder.pairs import write_pairs
    from dataset_builder.wording import load_knowledge

    records = read_clinical(
        tables,
        id_column=id_column,
        fields=fields or (),
        time_column=time_column,
        event_column=event_column,
        time_unit=time_unit,
        event_value=event_value,
        note=echo,
    )
    pairs = clinical_pairs(records, knowledge=load_knowledge(tasks))
    if not pairs:
        raise ValueError("Every cell of those columns is empty or a placeholder. Name other columns with --fields.")
    write_pairs(out, pairs)
    events = sum(bool(record.event) for record in records.values())
    echo(f"{len(records):,} patients" + (f", {events:,} with the event (death)" if events else ""))
    _echo_counts(Counter(str(pair.task) for pair in pairs))
    if silent := sum(not record.fields and record.time is None for record in records.values()):
        echo(f"{silent:,} patients have no value to ask about.")
    echo(f"Wrote {len(pairs):,} pairs to {out}")


@app.command("from-reports")
def from_reports(
    reports: Annotated[Path, Argument(help=_REPORTS)],
    llm: Llm,
    out: PairsOut,
    endpoint: Endpoint = None,
    questions: Annotated[int, Option(min=1, max=20, help="Questions to ask for, for each report.")] = 6,
    id_column: IdColumn = None,
    text_column: TextColumn = None,
    cache: Cache = None,
    workers: Workers = 4,
    lexicon: LexiconFile = None,
    seed: Seed = 0,
) -> None:
    """Have a language model write four-option questions from reports, and filter them."""
    from dataset_builder.lexicon import Lexicon
    from dataset_builder.records import JSON_SUFFIXES
    from dataset_builder.reports.questions import write_questions
    from dataset_builder.reports.sources import read_reports

    _check_out(out, JSON_SUFFIXES, [reports])
    sources, entities = read_reports(reports, id_column=id_column, text_column=text_column), Lexicon.load(lexicon)
    model = _model(llm, endpoint, cache, out, workers)
    kept, rejects = write_questions(sources, model, count=questions, lexicon=entities, seed=seed)
    bare = len({source.id for source in sources} - {pair.id for pair in kept})
    echo(f"{len(sources):,} reports" + (f"; {bare:,} ids are left without a question" if bare else ""))
    _echo_counts(model.counts)
    _write_screened(out, kept, rejects)


@app.command("filter")
def filter_pairs(
    qa: Questions,
    out: PairsOut,
    reports: Reports = None,
    id_column: IdColumn = None,
    text_column: TextColumn = None,
    lexicon: LexiconFile = None,
    balance: Annotated[bool, Option(help="Reorder options so that no position is favoured.")] = True,
    seed: Seed = 0,
) -> None:
    """Run the filters over any questions. With --reports, also check that each answer is supported."""
    from dataset_builder.filters import balance_positions, screen
    from dataset_builder.lexicon import Lexicon

    pairs = _read_pairs(qa, out)
    texts = _report_texts(reports, id_column, text_column, pairs)
    kept, rejects = screen(pairs, reports=texts, lexicon=Lexicon.load(lexicon))
    _write_screened(out, balance_positions(kept, seed=seed) if balance else kept, rejects)


@app.command("review-sheet")
def review_sheet(
    qa: Questions,
    out: Annotated[Path, Option(help="The .xlsx or .csv sheet to write.")],
    reports: Reports = None,
    id_column: IdColumn = None,
    text_column: TextColumn = None,
    sample: Annotated[int | None, Option(min=1, help="Take this many pairs at random.")] = None,
    seed: Seed = 0,
) -> None:
    """Write a sheet in which a pathologist keeps, corrects or rejects each pair."""
    from dataset_builder.review import write_review_sheet

    _check_out(out, (".xlsx", ".csv", ".tsv"), qa)
    pairs = _read_pairs(qa, out)
    texts = _report_texts(reports, id_column, text_column, pairs)
    rows = write_review_sheet(out, pairs, reports=texts, sample=sample, seed=seed)
    echo(f"Wrote {rows:,} pairs to {out}. Put keep or reject under verdict, then run `w2t dataset apply-review`.")


@app.command("apply-review")
def apply_verdicts(
    qa: Questions,
    sheet: Annotated[Path, Option(help="The review sheet, filled in.")],
    out: PairsOut,
    reviewed_only: Annotated[bool, Option("--reviewed-only", help="Leave out pairs that have no verdict.")] = False,
) -> None:
    """Apply the verdicts and corrections of a review sheet."""
    from dataset_builder.review import apply_review

    review = apply_review(_read_pairs(qa, out), sheet, reviewed_only=reviewed_only)
    echo(f"{review.corrected:,} pairs corrected, {review.unreviewed:,} without a verdict")
    _write_screened(out, review.kept, review.rejects)


@app.command("clean-captions")
def clean(
    captions: Annotated[Path, Argument(help=_REPORTS)],
    llm: Llm,
    out: Annotated[Path, Option(help="The .csv, .tsv or .xlsx table to write.")],
    endpoint: Endpoint = None,
    translate: Annotated[bool, Option("--translate", help="Translate into English first.")] = False,
    examples: Annotated[Path | None, Option(help="Your own examples: columns original and cleaned.")] = None,
    id_column: IdColumn = None,
    text_column: TextColumn = None,
    cache: Cache = None,
    workers: Workers = 4,
    lexicon: LexiconFile = None,
) -> None:
    """Have a language model cut captions down to what the tissue shows. The originals are kept."""
    from dataset_builder.lexicon import Lexicon
    from dataset_builder.reports.cleaning import clean_captions, read_examples
    from dataset_builder.reports.sources import read_reports
    from w2t_hf.tables import write_table

    _check_out(out, (".csv", ".tsv", ".xlsx"), [captions, *filter(None, [examples])])
    sources, entities = read_reports(captions, id_column=id_column, text_column=text_column), Lexicon.load(lexicon)
    shots = read_examples(examples) if examples else ()
    model = _model(llm, endpoint, cache, out, workers)
    rows = clean_captions(sources, model, translate=translate, examples=shots, lexicon=entities)
    write_table(out, (row._asdict() for row in rows))
    _echo_counts(model.counts)
    reasons = Counter(row.reason for row in rows if row.reason)
    echo(f"{len(rows) - reasons.total():,} captions cleaned, {reasons.total():,} not")
    _echo_counts(reasons)
    echo(f"Wrote {out}")


def _model(name: str, endpoint: str | None, cache: Path | None, out: Path, workers: int) -> "LanguageModel":
    from dataset_builder.llm import LanguageModel

    return LanguageModel(name, endpoint=endpoint, cache=cache or out.parent / "llm-cache", workers=workers)


def _check_out(out: Path, suffixes: Sequence[str], inputs: Iterable[Path]) -> None:
    if suffixes and out.suffix.lower() not in suffixes:
        raise ValueError(f"--out is {out}. Give it the suffix {' or '.join(suffixes)}.")
    if out.resolve() in map(Path.resolve, inputs):
        raise ValueError(f"{out} is also an input, and would be overwritten. Name another file with --out.")


def _read_pairs(paths: list[Path], out: Path) -> list["Pair"]:
    from dataset_builder.pairs import read_sources

    found, _ = read_sources(paths)
    _check_out(out, (), found)
    if not any(found.values()):
        raise ValueError(f"There is no question in {', '.join(map(str, paths))}.")
    return [pair for pairs in found.values() for pair in pairs]


def _report_texts(
    path: Path | None, id_column: str | None, text_column: str | None, pairs: Sequence["Pair"]
) -> dict[str, str]:
    from dataset_builder.reports.sources import read_reports, texts_for

    if path is None:
        return {}
    ids = {pair.id for pair in pairs}
    texts = texts_for(ids, read_reports(path, id_column=id_column, text_column=text_column))
    if not texts:
        raise ValueError(f"No id in {path} is the id of a question, such as {pairs[0].id}. Check --id-column.")
    echo(f"{len(texts):,} of {len(ids):,} ids have a report")
    return texts


def _write_screened(out: Path, kept: Sequence["Pair"], rejects: Sequence["Reject"]) -> None:
    from dataset_builder.filters import write_rejects
    from dataset_builder.pairs import write_pairs

    rejects_path = out.with_suffix(".rejects.csv")
    if kept:
        write_pairs(out, kept)
    write_rejects(rejects_path, rejects)
    echo(f"{len(rejects):,} rejected, listed in {rejects_path}")
    _echo_counts(Counter(reject.reason for reject in rejects))
    if not kept:
        first = f"{rejects[0].reason}. {rejects[0].detail}"
        raise ValueError(f"No pair was kept, so {out} was not written. The first reason: {first}")
    echo(f"Wrote {len(kept):,} pairs to {out}")


def _echo_counts(counts: Counter[str]) -> None:
    for name, count in counts.most_common():
        echo(f"{count:>8,}  {name}")
