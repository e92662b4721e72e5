import json

import pytest

from dataset_builder.lexicon import Lexicon
from dataset_builder.llm import LanguageModel, Prompt, PromptRefusedError
from dataset_builder.pairs import read_captions, read_pairs
from dataset_builder.reports.cleaning import rewrite_fault
from dataset_builder.reports.questions import write_questions
from dataset_builder.reports.replies import format_reply
from dataset_builder.reports.sources import PROMPTS, read_reports
from w2t_hf.tables import read_table, write_table

LEXICON = Lexicon.load()
GOOD = format_reply(
    [
        ("What is the diagnosis?", "melanoma", "nevus", "lymphoma", "sarcoma"),
        ("What else is seen?", "necrosis", "keratin", "mucin", "bone"),
        ("How old is the patient?", "40", "50", "60", "70"),
    ]
)


@pytest.fixture
def write(w2t, server, tmp_path):
    (tmp_path / "reports").mkdir()
    for name in ("01", "02", "03"):
        (tmp_path / f"reports/{name}.txt").write_text(f"Case {name}. Melanoma. No necrosis.")
    command = ("dataset", "from-reports", tmp_path / "reports", "--out", tmp_path / "qa.json", "--workers", 1)
    return lambda *options, expect=0: w2t(*command, *(options or server.options), expect=expect)


def test_questions_are_filtered_marked_and_paid_for_once(write, server, tmp_path):
    server.answer = lambda text: GOOD
    write()
    first = (tmp_path / "qa.json").read_text()
    pairs = read_pairs(tmp_path / "qa.json")
    assert [(pair.id, pair.answer, pair.origin) for pair in pairs] == [
        (name, "melanoma", "model-written (writer)") for name in ("01", "02", "03")
    ]
    assert len({pair.choices.index("melanoma") for pair in pairs}) == 3
    reasons = read_table(tmp_path / "qa.rejects.csv")["reason"].tolist()
    assert reasons == ["not supported by the report", "not inferable from a slide"] * 3
    assert "3  replies from the cache" in write().out
    assert [(request.path, request.model) for request in server.requests] == [("/v1/chat/completions", "writer")] * 3
    assert (tmp_path / "qa.json").read_text() == first


def test_bad_replies_are_survived_and_counted(write, server, tmp_path):
    replies = [(429, {"retry-after": "0"}, "slow down"), (503, {}, ""), "I cannot.", GOOD, (200, {}, "<html>"), GOOD]
    replies.append((400, {}, "too long"))
    server.answer = lambda text: replies.pop(0)
    out = write().out
    for count in ("rate limits", "server errors", "malformed replies", "unreadable responses", "report not used"):
        assert f"1  {count}" in out
    assert [pair.id for pair in read_pairs(tmp_path / "qa.json")] == ["01", "02"]


def test_a_stopped_run_resumes(write, server):
    server.answer = lambda text: GOOD if "01" in text else (401, {}, "no credit")
    assert "W2T_API_KEY" in write(expect=1).err
    server.answer, server.requests[:] = lambda text: GOOD, []
    write()
    assert [request.messages[-1]["content"][:7] for request in server.requests] == ["Case 02", "Case 03"]


def test_only_the_named_key_is_sent(write, server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_invented_for_this_test")
    server.answer = lambda text: GOOD
    write()
    assert "hf_invented" not in str(server.requests[0].headers)
    monkeypatch.setenv("W2T_API_KEY", "invented-key")
    write("--llm", "other", "--endpoint", server.url)
    assert server.requests[-1].headers["authorization"] == "Bearer invented-key"


def test_text_goes_only_to_the_named_address(write, server):
    server.answer = lambda text: (307, {"location": f"{server.url}/elsewhere"}, "")
    assert "redirect" in write(expect=1).err
    assert {request.path for request in server.requests} == {"/v1/chat/completions"}
    server.requests.clear()
    assert "--endpoint" in write("--llm", server.url, expect=1).err
    with pytest.raises(ValueError, match="whole address"):
        LanguageModel("writer", endpoint=server.url.removeprefix("http://"), cache="unused")
    assert not server.requests
    server.close()
    assert "could not be reached" in write(expect=1).err


def test_empty_and_huge_reports_are_listed_and_not_sent(write, server, tmp_path):
    (tmp_path / "reports/02.txt").write_text("N/A")
    (tmp_path / "reports/03.txt").write_text("word " * 10_000)
    server.answer = lambda text: GOOD
    assert "2  report not used" in write().out
    assert len(server.requests) == 1


def test_real_reports_through_an_endpoint(real_data, w2t, server, tmp_path):
    reports = read_reports(real_data / "captions/SlideBench-Caption-TCGA.csv")
    assert len(reports) == 734
    write_table(tmp_path / "r.csv", ({"Nr": report.id, "Befund": report.text} for report in reports[:3]))
    server.answer = lambda text: format_reply(
        [("Type?", "urothelial carcinoma", "a", "b", "c"), ("Also?", "glioma", "a", "b", "c")]
    )
    command = ("dataset", "from-reports", tmp_path / "r.csv", *server.options, "--out", tmp_path / "qa.json")
    assert "--text-column" in w2t(*command, expect=1).err
    w2t(*command, "--id-column", "nr", "--text-column", "befund")
    assert [(pair.id, pair.answer) for pair in read_pairs(tmp_path / "qa.json")] == [
        (report.id, "urothelial carcinoma") for report in reports[:3]
    ]


def test_a_real_small_model_keeps_to_the_format(real_data, tmp_path):
    model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct", cache=tmp_path)
    report = min(read_reports(real_data / "captions/SlideBench-Caption-TCGA.csv"), key=lambda report: len(report.text))
    kept, rejects = write_questions([report], model, count=1)
    pair = (kept or [rejects[-1].pair])[0]
    assert pair.question.endswith("?") and len(pair.choices) == 4 and pair.answer in pair.choices
    assert pair.origin == "model-written (HuggingFaceTB/SmolLM2-135M-Instruct)"
    with pytest.raises(PromptRefusedError, match="the model takes 8192"):
        model.reply(Prompt([{"role": "user", "content": "hello"}], [""], 9000))


@pytest.mark.parametrize(
    ("rewrite", "reason"),
    [
        ("Tubular adenoma, low-grade dysplasia. Malignancy is not seen.", None),
        ("Tubular adenoma.", None),
        ("Tubular adenoma with high grade dysplasia.", "adds a finding"),
        ("Tubular adenoma with schistosomiasis.", "adds a finding"),
        ("Tubular adenoma, 9 mm.", "adds a finding"),
        ("Tubular adenoma with malignancy.", "flips a negation"),
        ("Tubular adenoma without dysplasia.", "flips a negation"),
        ("Tubular adenoma. Colitis.", "drops a doubt"),
        ("Jar 1.", "drops every finding"),
        ("", "malformed"),
    ],
)
def test_rewrites(rewrite, reason):
    original = "Jar 1: tubular adenoma with low grade dysplasia, 4 mm. No malignancy. Possible colitis."
    assert (rewrite_fault(original, rewrite, LEXICON) or [None])[0] == reason


def test_our_own_examples_pass_the_checks():
    assert not any(rewrite_fault(*example, LEXICON) for example in PROMPTS["cleaning"]["examples"])


def test_cleaning_keeps_originals_and_feeds_a_build(w2t, server, tmp_path):
    originals = ["Biopt: adenocarcinoom.", "Geen dysplasie.", "Poliep van 4 mm.", "Colitis, zie brief."]
    write_table(
        tmp_path / "in.csv", ({"slide": f"0{n}", "caption": text, "label": "x"} for n, text in enumerate(originals))
    )
    cut_short = json.dumps({"choices": [{"message": {"content": "Coli"}, "finish_reason": "length"}]})
    replies = {
        "Biopt: adenocarcinoom.": "Biopsy: adenocarcinoma.",
        "Biopsy: adenocarcinoma.": "<think>A label.</think>Adenocarcinoma.",
        "Geen dysplasie.": "No dysplasia.",
        "No dysplasia.": "Dysplasia.",
        "Poliep van 4 mm.": "Polyp of 40 mm.",
        "Colitis, zie brief.": (200, {}, cut_short),
    }
    server.answer = lambda text: replies[text.splitlines()[-1]]
    out = tmp_path / "clean.csv"
    w2t("dataset", "clean-captions", tmp_path / "in.csv", *server.options, "--translate", "--out", out)
    table = read_table(out)
    assert table["original"].tolist() == originals
    assert table["reason"].tolist() == ["", "flips a negation", "translation failed", "translation failed"]
    captions = read_captions(out)
    assert [pair.answer for pair in captions] == ["Adenocarcinoma.", "No dysplasia.", *originals[2:]]
    assert (captions[0].id, captions[0].label, captions[0].origin) == ("00", "x", "model-written (writer)")
