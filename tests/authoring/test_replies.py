from hypothesis import given, settings
from hypothesis import strategies as st

from dataset_builder.reports.replies import format_reply, parse_reply

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
phrases = st.text("abAB 12+-:.)?é%<", min_size=1, max_size=12).map(lambda text: " ".join(text.split())).filter(bool)
questions = st.lists(st.tuples(*[phrases] * 5), max_size=4)


@seeded
@given(questions, st.sampled_from(["{}", "**{}**", "- {}", "  {}\r", "1. {}\n"]))
def test_what_was_written_is_read_back(written, decoration):
    reply = "Sure! Here they are:\n" + "\n".join(map(decoration.format, format_reply(written).splitlines()))
    drafts = parse_reply(reply + "\nI hope that this helps.")
    assert [(draft.question, *draft.options) for draft in drafts] == written
    assert [draft.answer for draft in drafts] == [parts[1] for parts in written]


@seeded
@given(st.lists(st.sampled_from(["Question:", "Q1.", "Answer:", "Wrong:", "A)", "b.", "B", " ", "\n", "x", "?", "1."])))
def test_any_reply_gives_only_text_that_it_holds(pieces):
    reply = "".join(pieces)
    for draft in parse_reply(reply):
        assert all(text in " ".join(reply.split()) for text in (draft.question, draft.answer, *draft.options))


@seeded
@given(st.integers(0, 3), st.sampled_from(["{letter}", "({letter})", "{letter}) {text}", "{text}"]))
def test_a_letter_stands_for_its_option(right, form):
    options = ["low", "high", "mixed", "none"]
    lines = [f"{letter}) {text}" for letter, text in zip("ABCD", options, strict=True)]
    answer = form.format(letter="ABCD"[right], text=options[right])
    (draft,) = parse_reply("\n".join(["### Question 1:", "Which grade?", *lines, f"Correct answer: {answer}"]))
    assert (draft.question, draft.options, draft.answer) == ("Which grade?", tuple(options), options[right])


def test_doubt_gives_no_option():
    first, second = parse_reply("Q: a?\nA) x\nB) y\nAnswer: A) y\nQ: b?\nAnswer: x\nAnswer: y")
    assert first.answer not in first.options
    assert second.answer == ""
