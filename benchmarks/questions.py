"""Compares the released answers with the Biotab tables, and measures the support filter on SlideBench.

Usage: python benchmarks/questions.py "$W2T_TEST_DATA"
"""

import sys
from collections import Counter
from pathlib import Path

from dataset_builder.clinical import read_clinical
from dataset_builder.lexicon import Lexicon
from dataset_builder.pairs import read_pairs, read_sources
from dataset_builder.reports.sources import read_reports, texts_for
from dataset_builder.support import Report


def compare_with_released(data: Path) -> None:
    records = read_clinical([data / "clinical/biotab"])
    pairs = [pair for pairs in read_sources([data / "wsi-vqa"])[0].values() for pair in pairs]
    patients = {pair.id for pair in pairs}

    def released(subject: str) -> dict[str, str]:
        return {pair.id: pair.answer for pair in pairs if not pair.choices and subject in pair.question}

    for task in ("histological_type", "progesterone_receptor", "her2", "vital_status"):
        theirs = released(task)
        ours = {patient: record.fields[task] for patient, record in records.items() if task in record.fields}
        differ = Counter(f"{answer} -> {ours.get(id_)}" for id_, answer in theirs.items() if answer != ours.get(id_))
        unasked = Counter(ours[patient] for patient in (patients & set(ours)) - set(theirs))
        print(f"{task}: {len(theirs)} released, {len(ours)} ours, {len(set(ours) - patients)} outside the benchmark")
        print(f"  different: {dict(differ)}\n  in the benchmark but not asked: {dict(unasked)}")
    gaps = [(records[id_].time or 0) - float(days) for id_, days in released("survival").items()]
    print(f"survival: {len(gaps)} released; ours equal {gaps.count(0)}, later {sum(gap > 0 for gap in gaps)}")


def measure_support(data: Path) -> None:
    pairs, lexicon = read_pairs(data / "captions/SlideBench-VQA-TCGA.csv"), Lexicon.load()
    texts = texts_for({pair.id for pair in pairs}, read_reports(data / "captions/SlideBench-Caption-TCGA.csv"))
    reports = {id_: Report(text, lexicon) for id_, text in texts.items()}
    passed: dict[str, list[bool]] = {"right answers": [], "wrong options": []}
    for pair in pairs:
        for option in pair.choices:
            kind = "right answers" if option == pair.answer else "wrong options"
            passed[kind].append(reports[pair.id].objection(pair.question, option) is None)
    for kind, results in passed.items():
        print(f"support filter passes {sum(results)} of {len(results)} {kind} ({sum(results) / len(results):.1%})")


if __name__ == "__main__":
    compare_with_released(Path(sys.argv[1]))
    measure_support(Path(sys.argv[1]))
