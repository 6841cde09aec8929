"""What each method takes of a file, and what it refuses."""

import pytest
from data_helpers import chat
from odd_tokenizers import sentencepiece_like, with_bos
from stock_templates import stock
from tiny import CHATML, tiny_tokenizer

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question
from tunefork._data.templates.encoding import ScoringEncoder

PAIR = {"prompt": "Q", "chosen": "red", "rejected": "blue"}
KINDS = {
    "document": {"text": "Q"},
    "prompt": {"prompt": "Q", "reply": "red"},
    "reply": {"prompt": "Q", "completion": "red"},
    "labelled": {"prompt": "Q", "completion": "red", "label": True},
    "pair": PAIR,
}
TAKEN = {
    "replies": {"document", "reply"},
    "pairs": {"pair"},
    "whole_pairs": {"pair"},
    "labels": {"labelled", "pair"},
    "prompts": {"prompt", "reply", "labelled", "pair"},
    # Prompts alone must be asked for, as `preview` does when it finds no replies.
    None: set(KINDS) - {"prompt"},
}
COMMANDS = {"document": "sft", "prompt": "grpo", "reply": "sft", "labelled": "kto", "pair": "dpo"}


@pytest.mark.parametrize(("kind", "takes"), [(k, t) for k in KINDS for t in TAKEN if t or k in TAKEN[t]])
def test_data_of_another_kind_is_refused_with_a_way_out_before_the_model_is_read(prepare, kind, takes, tmp_path):
    if kind in TAKEN[takes]:
        assert len(prepare([KINDS[kind]], takes)) == 1
        return
    way_out = "" if takes == "prompts" else f"Train it with {COMMANDS[kind]}"
    with pytest.raises(RefusedError, match=rf"line 2: .*{way_out}.* add --columns"):
        prepare([None, KINDS[kind]], takes, model=tmp_path, skip_bad_rows=True)


@pytest.mark.parametrize(("kind", "takes"), [("prompt", "replies"), ("document", "prompts")])
def test_the_suggested_columns_work(prepare, kind, takes):
    with pytest.raises(RefusedError) as refusal:
        prepare([KINDS[kind]], takes)
    assert len(prepare([KINDS[kind]], takes, columns=str(refusal.value).rpartition("--columns ")[2])) == 1


def test_a_label_that_appears_later_is_not_passed_over(prepare):
    with pytest.raises(RefusedError, match="line 2: it has 'label', which the first record lacks"):
        prepare([KINDS["reply"], KINDS["labelled"]], "replies", columns="prompt=prompt")


@pytest.mark.parametrize("make_tokenizer", [lambda: tiny_tokenizer(None), sentencepiece_like])
def test_both_sides_of_a_pair_keep_the_same_prompt_ids(load, marked, make_tokenizer):
    tokenizer = make_tokenizer()
    prompt_ids = tokenizer.encode("Colour: ")
    assert tokenizer.encode("Colour: red")[: len(prompt_ids)] != prompt_ids
    (pair,) = load([{**PAIR, "prompt": "Colour: "}], tokenizer)
    assert [side.ids[~side.trained].tolist() for side in pair.sequences] == [prompt_ids] * 2
    assert marked(pair, tokenizer) == [f"Colour: «{word}{tokenizer.eos_token}»" for word in ("red", "blue")]
    assert pair.labels == (True, False)


@pytest.mark.parametrize("takes", ["pairs", "labels", "whole_pairs"])
def test_a_pair_with_no_difference_is_dropped_and_counted(prepare, takes):
    long = "0" * 40
    sides = [("red", "red"), (long + "1", long + "2"), ("red", long), ("red", ""), ("red", "blue")]
    dataset = prepare([{**PAIR, "chosen": one, "rejected": other} for one, other in sides], takes, max_length=30)
    assert [(example.row, example.labels) for example in dataset] == [(2, (True, False)), (4, (True, False))]
    assert (dataset.counts.rows, dataset.counts.dropped, dataset.counts.cut, dataset.longest) == (5, 3, 1, 30)
    warnings = " ".join(dataset.warnings())
    assert "the same tokens as chosen and as rejected: line 1." in warnings
    assert "no difference between chosen and rejected in the first 30 tokens (--max-length): line 2." in warnings


@pytest.mark.parametrize(
    ("good", "bad", "warning"),
    [
        (3, 0, "3 good and 0 bad replies. kto learns from the contrast, so add bad ones"),
        (0, 3, "add good ones"),
        (6, 2, "6 good and 2 bad replies, so the good ones dominate. --bad-weight 3 "),
        (2, 5, "--good-weight 2.5 "),
        (4, 2, None),
    ],
)
def test_uneven_labels_get_a_warning(prepare, capsys, good, bad, warning):
    prepare([{**KINDS["reply"], "label": label} for label in [True] * good + [False] * bad], "labels")
    said = capsys.readouterr().err
    assert warning in said if warning else "warning" not in said


@pytest.mark.parametrize(
    "make_tokenizer",
    [tiny_tokenizer, lambda: with_bos("{{ bos_token }}" + CHATML), lambda: stock("qwen3"), lambda: stock("llama3")],
)
def test_a_side_to_score_is_the_whole_templated_conversation(load, make_tokenizer):
    tokenizer = make_tokenizer()
    tools = [{"type": "function", "function": {"name": "paint"}}] if "tools" in tokenizer.chat_template else None
    record = {**PAIR, "prompt": chat("P", "R", "Q"), "tools": tools}
    (pair,), (asked,) = (load([record], tokenizer, form=form) for form in ("whole_pairs", "prompts"))
    for side, reply in zip(pair.sequences, ("red", "blue"), strict=True):
        expected = tokenizer.apply_chat_template(chat("P", "R", "Q", reply), tools=tools)["input_ids"]
        for sequence in (side, ScoringEncoder(tokenizer, ())(asked.question, reply)):
            assert sequence.ids.tolist() == expected
            assert sequence.trained.tolist() == [False] * (len(expected) - 1) + [True]


def test_without_a_template_a_side_to_score_is_prompt_reply_and_eos(load):
    tokenizer, record = with_bos(None), {"instruction": "Colour:", "chosen": "red", "rejected": "blue"}
    (pair,), (asked,) = load([record], tokenizer, form="whole_pairs"), load([record], form="prompts")
    scored = ScoringEncoder(tokenizer, ())(asked.question, "red")
    assert pair.sequences[0].ids.tolist() == scored.ids.tolist() == tokenizer.encode("Colour:\nred")


def test_any_completion_can_be_scored_or_is_refused_with_its_place():
    tokenizer, question = tiny_tokenizer(), Question(chat("Q"), chat("Q"), None, {}, "here, line 3")
    whole = tokenizer.apply_chat_template(chat("Q", ""))["input_ids"]
    assert ScoringEncoder(tokenizer, ())(question, "").ids.tolist() == whole
    with pytest.raises(RefusedError, match=r"cannot read here, line 3: .*need a chat template"):
        ScoringEncoder(tiny_tokenizer(None), ())(question, "red")
