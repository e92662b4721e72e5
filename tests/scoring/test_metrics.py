import json
import shutil

import numpy as np
import pytest
from lifelines.utils import concordance_index
from sklearn import metrics as sklearn

from dataset_builder.lexicon import Lexicon
from training.metrics import choice, facts, labels, released, survival, text
from training.metrics.meteor import Meteor
from training.metrics.statistic import Unavailable, mean_of, mean_over_folds, unweighted
from training.scoring import bootstrap
from w2t_hf.tasks import Task

TEXTS = [
    ("invasive ductal carcinoma", "invasive ductal carcinoma"),
    ("the margins are free of tumor", "all margins are negative for tumors"),
    ("", "grade 2"),
    ("no no no", "no"),
    ("4.5 x 3.0 x 2.7 cm", "4.5 x 3.0 x 2.0 cm"),
    ("carcinoma of the lobular type is large", "a big lobular carcinoma"),
    ("a number of nodes", "several lymph nodes"),
]


def drawn(rows, resamples=3):
    """Row weights, and the rows that each set of weights stands for."""
    weights = np.vstack([np.ones(rows), np.random.default_rng(0).poisson(1, (resamples, rows))])
    return weights, [np.repeat(np.arange(rows), counts.astype(int)) for counts in weights]


def as_coco(pairs, rows):
    return [{number: [pairs[row][side]] for number, row in enumerate(rows)} for side in (1, 0)]


def real_pairs(folder):
    closed = [pair for pair in json.loads((folder / "wsi-vqa/WsiVQA_test.json").read_text()) if "Choice" in pair]
    return [(text.spaced_words(pair["Choice"][1]), text.spaced_words(pair["Answer"])) for pair in closed]


@pytest.fixture(params=["written", "real"])
def pairs(request):
    return TEXTS if request.param == "written" else real_pairs(request.getfixturevalue("real_data"))


def test_bleu_and_rouge_equal_pycocoevalcap_on_every_resample(pairs):
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.rouge.rouge import Rouge

    weights, samples = drawn(len(pairs))
    bleu, rouge = (metric(*zip(*pairs, strict=True))(weights) for metric in (text.bleu, text.rouge_l))
    for at, rows in enumerate(samples):
        expected = Bleu(4).compute_score(*as_coco(pairs, rows), verbose=0)[0]
        assert [bleu[f"bleu_{n}"][at] for n in text.ORDERS] == pytest.approx(expected, abs=1e-6)
        assert rouge["rouge_l"][at] == pytest.approx(Rouge().compute_score(*as_coco(pairs, rows))[0], abs=1e-9)


@pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
def test_meteor_equals_pycocoevalcap_and_is_cached(request, tmp_path, monkeypatch):
    import threading

    from pycocoevalcap.meteor.meteor import Meteor as Theirs

    pairs = list(TEXTS)
    try:
        pairs += real_pairs(request.getfixturevalue("real_data"))
    except pytest.skip.Exception:
        pairs *= 3
    weights, samples = drawn(len(pairs))
    with Meteor(cache=tmp_path / "cache") as meteor:
        ours = meteor(*zip(*pairs, strict=True))(weights)["meteor"]
        # Their wrapper talks to the same Java process, which takes seconds to start.
        monkeypatch.setattr(Theirs, "__init__", lambda self: None)
        monkeypatch.delattr(Theirs, "__del__")
        theirs = Theirs()
        theirs.lock, theirs.meteor_p = threading.Lock(), type("Pipes", (), {})
        theirs.meteor_p.stdin, theirs.meteor_p.stdout = meteor._java.stdin.buffer, meteor._java.stdout.buffer
        assert ours == pytest.approx([theirs.compute_score(*as_coco(pairs, rows))[0] for rows in samples], abs=1e-6)
    monkeypatch.setenv("PATH", "")
    with Meteor(cache=tmp_path / "cache") as meteor:
        assert meteor(*zip(*pairs, strict=True))(weights)["meteor"] == pytest.approx(ours)
        with pytest.raises(Unavailable, match="needs Java"):
            meteor(["a new answer"], ["a new truth"])


GRADES = ["grade 1", "grade 2", "grade 3"]
TYPES = ["ductal carcinoma", "invasive ductal carcinoma", "lobular carcinoma", "not mentioned"]


@pytest.mark.parametrize(
    ("said", "options", "picked"),
    [
        ("Grade 2.", GRADES, "grade 2"),
        ("B", GRADES, "grade 2"),
        ("The answer is (c).", GRADES, "grade 3"),
        ("B. grade 2", GRADES, "grade 2"),
        ("B", ["B", "A"], "B"),
        ("I think it is grade 3 here", GRADES, "grade 3"),
        ("a lobular carcinoma", TYPES, "lobular carcinoma"),
        ("This is invasive ductal carcinoma", TYPES, "invasive ductal carcinoma"),
        ("lobular carcinomma", TYPES, "lobular carcinoma"),
        ("No, the margins are free.", ["yes", "no"], "no"),
        ("ER+", ["ER-", "ER+"], "ER+"),
        ("", GRADES, None),
        ("zzz", GRADES, None),
        ("E", GRADES, None),
        ("grade 4", GRADES, None),
        ("grade 1 or grade 2", GRADES, None),
        ("grade 1 or grade 12", ["grade 1", "grade 12"], None),
        ("ductal carcinoma or invasive ductal carcinoma", TYPES, None),
        ("carcinoma", TYPES, None),
        ("not positive", ["positive", "negative"], None),
        ("it is not lobular carcinoma", ["lobular carcinoma", "sarcoma"], None),
    ],
)
def test_free_text_is_read_as_one_option_or_none(said, options, picked):
    assert choice.pick_option(said, options) == picked


def test_a_letter_is_not_a_position_among_classes():
    task = Task("subtype", "label", ["Basal", "Luminal A"], excluded=["Other"])
    assert labels.class_indices(["A", "basal.", "other", "B"], task) == [1, 0, -1, -1]


def test_fact_ent_knows_synonyms_negation_and_numbers():
    cases = {
        ("IDC", "infiltrating ductal carcinoma"): 1,
        ("necrosis is present", "no necrosis"): 0,
        ("necrosis is absent", "no necrosis"): 1,
        ("ductal carcinoma with necrosis", "ductal carcinoma"): 2 / 3,
        ("3 cm", "2 cm"): 0,
        ("Yes.", "yes"): 1,
        ("zzz", "yes"): 0,
        ("", "yes"): 0,
    }
    assert facts.fact_scores(*zip(*cases, strict=True), Lexicon.load()) == pytest.approx(list(cases.values()))
    assert facts.fact_scores(["IDC"], ["ductal carcinoma"], Lexicon({"ductal carcinoma": []})) == [0]


@pytest.mark.parametrize("positive", [None, 2])
def test_label_figures_equal_scikit_learn_on_every_resample(positive):
    random = np.random.default_rng(1)
    true, said = random.integers(3, size=90), random.integers(-1, 3, size=90)
    # Small counts give many tied scores.
    counts = random.integers(1, 4, (90, 3)) + np.eye(3)[true]
    probabilities = counts / counts.sum(axis=1, keepdims=True)
    weights, samples = drawn(90)
    ours = labels.classification(said, true, classes=3, positive=positive)(weights)
    ours |= labels.auroc(probabilities, true, positive=positive)(weights)
    for at, rows in enumerate(samples):
        y, guess, scores = true[rows], said[rows], probabilities[rows]
        scored = [0, 1, 2] if positive is None else [positive]
        precision, recall, f1, _ = sklearn.precision_recall_fscore_support(y, guess, labels=scored, average="macro")
        assert {name: values[at] for name, values in ours.items()} == pytest.approx(
            {
                "accuracy": sklearn.accuracy_score(y, guess),
                "precision": precision,
                "recall": recall,
                "f1": f1,
                "macro_f1": sklearn.f1_score(y, guess, labels=[0, 1, 2], average="macro"),
                "auroc": sklearn.roc_auc_score(y, scores, multi_class="ovr")
                if positive is None
                else sklearn.roc_auc_score(y == positive, scores[:, positive]),
            }
        )


def test_calibration_error_of_a_worked_example():
    # Two rows at 0.95 with one right, and two at 0.65 with both right: (2 * 0.45 + 2 * 0.35) / 4.
    probabilities = np.array([[0.95, 0.05], [0.05, 0.95], [0.65, 0.35], [0.35, 0.65]])
    assert unweighted(labels.calibration_error(probabilities, [0, 0, 0, 1]), 4) == {"ece": pytest.approx(0.4)}


def test_c_index_equals_lifelines_with_ties_and_censoring(monkeypatch):
    monkeypatch.setattr(survival, "EVENTS_PER_BLOCK", 7)
    random = np.random.default_rng(2)
    time, event, risk = random.integers(20, size=80), random.random(80) < 0.4, random.integers(9, size=80)
    weights, samples = drawn(80)
    expected = [concordance_index(time[rows], -risk[rows], event[rows]) for rows in samples]
    assert survival.c_index(risk, time, event)(weights)["c_index"] == pytest.approx(expected)
    assert unweighted(survival.c_index([np.nan] * 80, time, event), 80) == {"c_index": 0.5}


def test_a_mean_over_folds_skips_folds_that_cannot_define_the_figure():
    score, true = np.array([0.1, 0.2, 0.9, 0.8, 0.7, 0.6, 0.5]), np.array([0, 1, 0, 1, 0, 1, 1])
    table = np.column_stack([1 - score, score])
    statistic = mean_over_folds(list("aabbbcc"), lambda rows: labels.auroc(table[rows], true[rows], positive=1))
    assert unweighted(statistic, 7) == {"auroc": (1 + 0.5) / 2}


def test_the_bootstrap_resamples_patients_and_not_rows(monkeypatch):
    def width(copies):
        patients = np.repeat(np.arange(100), copies)
        draws = bootstrap.Bootstrap(patients.astype(str)).draws(mean_of("x", patients % 2), list(range(len(patients))))
        figure = bootstrap.interval(draws["x"], len(patients))
        assert figure["value"] == 0.5
        return figure["high"] - figure["low"]

    single = width(1)
    assert single == pytest.approx(2 * 1.96 * 0.05, rel=0.1)
    monkeypatch.setattr(bootstrap, "WEIGHTS_AT_ONCE", 50_000)
    assert width(9) == pytest.approx(single)


def test_the_released_rules_flatter_as_their_code_does():
    assert unweighted(released.choice_accuracy(["", "3"], ["grade 2"] * 2, [GRADES] * 2), 2) == {"choice_accuracy": 0.5}
    always_commonest = unweighted(released.majority_class_f1([1] * 4, [1, 1, 1, 0]), 4)
    assert always_commonest == pytest.approx({"precision": 1, "recall": 0.75, "f1": 6 / 7})
    assert unweighted(released.mean_above_zero("x", [0, 0, 0.5, 1]), 4) == {"x": 0.75}
    # Perfect predictions of time score zero, since they are passed as risks.
    assert unweighted(released.uncensored_c_index(["1", "2", "long", "3"], [1, 2, 0, 3]), 4) == {"c_index": 0}
    assert released.released_words("HER2: 3+ (2.5 cm).") == "her2 3 2.5 cm ."


def test_the_evaluate_modules_work_offline(tmp_path):
    from training.metrics import modules

    def compute(module, predictions, references, **more):
        return module(cache_dir=tmp_path).compute(predictions=predictions, references=references, **more)

    task = Task("pr", "label", ["Negative", "Positive"], "Positive", ["Indeterminate"])
    truth = ["Positive", "Negative", "Positive", "Indeterminate"]
    assert compute(modules.Bleu, ["Ductal carcinoma."], ["lobular carcinoma"])["bleu_1"] == pytest.approx(0.5)
    assert compute(modules.RougeL, ["Ductal carcinoma."], ["lobular carcinoma"]) == {"rouge_l": pytest.approx(0.5)}
    assert compute(modules.FactEnt, ["IDC", "no"], ["ductal carcinoma", "yes"]) == {"fact_ent": 0.5}
    closed = (["B", ""], ["grade 2"] * 2)
    assert compute(modules.ChoiceAccuracy, *closed, choices=[GRADES] * 2) == {"choice_accuracy": 0.5}
    assert compute(modules.ReleasedChoiceAccuracy, *closed, choices=[GRADES] * 2) == {"choice_accuracy": 1}
    assert compute(modules.Classification, ["positive"] * 4, truth, task=task)["precision"] == pytest.approx(2 / 3)
    probabilities = [[0.1, 0.3], [0.5, 0.5], [0.6, 0.4], [0, 1]]
    assert compute(modules.ClassProbabilities, probabilities, truth, task=task)["auroc"] == 0.5
    assert compute(modules.ConcordanceIndex, [3, 1, 2], [1, 2, 3], events=[True, False, True]) == {"c_index": 1}
