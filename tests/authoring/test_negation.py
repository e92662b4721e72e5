import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataset_builder.lexicon import Lexicon
from dataset_builder.negation import read_words

LEXICON = Lexicon.load()
LVI = "lymphovascular invasion"


@pytest.mark.parametrize(
    ("text", "affirmed", "negated"),
    [
        ("No necrosis, atypia or mitoses.", [], ["necrosis", "atypia", "mitosis"]),
        ("No dysplasia, chronic inflammation.", ["inflammation"], ["dysplasia"]),
        ("Necrosis is present and angiolymphatic invasion is absent.", ["necrosis"], [LVI]),
        ("Necrosis, atypia and mitoses are not identified.", [], ["necrosis", "atypia", "mitosis"]),
        ("There is necrosis, and atypia and mitoses are absent.", ["necrosis"], ["atypia", "mitosis"]),
        ("Adenocarcinoma with LVI not seen", ["adenocarcinoma"], [LVI]),
        ("No necrosis but marked atypia", ["atypia"], ["necrosis"]),
        ("No necrosis is seen and the margin is involved", ["margin"], ["necrosis"]),
        ("Necrosis: no\nUlceration: present\nLVI: not identified", ["ulceration"], ["necrosis", LVI]),
        ("There is no evidence of\nperineural invasion.", [], ["perineural invasion"]),
        ("Margins are free of tumour.", [], ["margin"]),
        ("Margins are tumour-free.", [], ["margin"]),
        ("Melanoma with negative resection margins", ["melanoma"], ["margin"]),
        ("The melanoma is negative for BRAF", ["melanoma"], ["braf"]),
        ("ER-positive, HER2-negative ductal carcinoma", ["estrogen receptor", "ductal carcinoma"], ["her2"]),
        ("ER and PR negative", [], ["estrogen receptor", "progesterone receptor"]),
        ("Invasive carcinoma of no special type with necrosis", ["ductal carcinoma", "necrosis"], []),
        ("Lymphoma cannot be excluded", ["lymphoma"], []),
        ("Clear cell renal cell carcinoma", ["clear cell", "renal cell carcinoma"], []),
        ("Non-small cell carcinoma", ["non-small cell carcinoma"], []),
        ("Ductal carcinoma in-situ (DCIS)", ["ductal carcinoma in situ"], []),
    ],
)
def test_findings(text, affirmed, negated):
    assert LEXICON.findings(text) == {(name, False) for name in affirmed} | {(name, True) for name in negated}


def test_a_users_lexicon_replaces_ours(tmp_path):
    path = tmp_path / "mine.txt"
    path.write_text("\ufeff# kidney\r\ncrescent | crescentic lesion\r\n\r\n", encoding="utf-8")
    assert Lexicon.load(path).findings("No crescentic lesions. Necrosis.") == {("crescent", True)}
    path.write_text("crescent;crescentic lesion")
    with pytest.raises(ValueError, match="semicolons"):
        Lexicon.load(path)
    path.write_text("a | shared\nb | Shared")
    with pytest.raises(ValueError, match="both 'a' and 'b'"):
        Lexicon.load(path)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from(["no", "is", "are", "absent", "negative", "and", "or", ",", ":", "margin", "x", "\n"])))
def test_a_cue_never_reaches_another_sentence(words):
    first, _, *_, last = read_words(f"Necrosis. {' '.join(words)}. Atypia")
    assert not first.negated and not last.negated
