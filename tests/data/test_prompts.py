"""Records as prompts to sample from."""

import datetime

import pyarrow
import pytest
from data_helpers import chat
from odd_tokenizers import with_bos
from pyarrow import parquet
from stock_templates import stock
from tiny import tiny_tokenizer

from tunefork._core.errors import RefusedError

ASKED = chat("P", "R", "Q")
DIALOGUE = "\n\nHuman: P\n\nAssistant: R\n\nHuman: Q\n\nAssistant:"


@pytest.mark.parametrize(
    ("record", "prompt", "answer", "columns"),
    [
        ({"prompt": "Q"}, "Q", None, []),
        ({"question": "Q", "answer": 42, "level": 2}, "Q", "42", ["answer", "level"]),
        ({"question": "Q", "answer": ["A", "B"]}, "Q", None, ["answer"]),
        ({"question": "Q", "answer": None}, "Q", None, ["answer"]),
        ({"prompt": "Q", "label": "spam"}, "Q", None, ["label"]),
        ({"instruction": "Q", "input": "C", "output": "A"}, "Q\n\nC", "A", ["input", "output"]),
        ({"prompt": "Q", "completion": "A", "label": True}, "Q", "A", ["completion", "label"]),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "Q", "A", ["chosen", "rejected"]),
        ({"prompt": ASKED}, ASKED, None, []),
        ({"prompt": DIALOGUE}, ASKED, None, []),
        ({"prompt": ASKED, "completion": chat("Q", "A")[1:]}, ASKED, "A", ["completion"]),
        ({"messages": ASKED}, ASKED, None, []),
        ({"messages": ASKED, "answer": "A"}, ASKED, "A", ["answer"]),
        ({"messages": chat("P", "R", "Q", "A")}, ASKED, "A", []),
        ({"chosen": DIALOGUE + " A", "rejected": DIALOGUE + " B"}, ASKED, "A", ["chosen", "rejected"]),
        (
            {"prompt": "P", "chosen": chat("P", "R", "Q", "A"), "rejected": chat("P", "R", "Q", "B")},
            ASKED,
            "A",
            ["chosen", "rejected"],
        ),
    ],
)
def test_every_shape_gives_its_prompt_and_keeps_the_rest_for_rewards(load, record, prompt, answer, columns):
    (example,) = load([record], form="prompts")
    question, (sequence,) = example.question, example.sequences
    messages = chat(prompt) if isinstance(prompt, str) else prompt
    assert (question.prompt, question.messages, question.answer) == (prompt, messages, answer)
    assert question.columns == {column: record[column] for column in columns}
    assert question.place == "data.jsonl, line 1"
    expected = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (sequence.ids.tolist(), sequence.target_count, example.labels) == (expected, 0, ())


@pytest.mark.parametrize("name", ["qwen3", "llama3", "gemma", "glm4moe", "deepseekv3", None])
def test_the_prompt_and_the_stop_token_are_those_of_sft(load, name):
    tokenizer = stock(name) if name else with_bos(None)
    taught = load([{"instruction": "Q", "output": "A"}], tokenizer)
    asked = load([{"instruction": "Q"}], tokenizer, form="prompts")
    (whole,) = taught[0].sequences
    assert asked[0].sequences[0].ids.tolist() == whole.ids[~whole.trained].tolist()
    assert asked.stop_ids == [whole.ids[-1]]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", '\ufeffPrompt \r\n"Red, or blue?"\r\n\r\nWhy?\r\n', None),
        ("a.csv", '"Red, or blue?"\nWhy?', "prompt=0"),
        ("a.tsv", "QUESTION\nRed, or blue?\nWhy?\n", None),
        ("a.txt", "prompt\nRed, or blue?\nWhy?\n", "prompt=prompt"),
        ("a.json", '\ufeff[{" Instruction": "Red, or blue?"},\n{" Instruction": "Why?"}]', None),
        ("a.jsonl", '{"problem": "Red, or blue?"}\r\n\r\n{"problem": "Why?"}', "prompt=problem"),
    ],
)
def test_spellings_of_a_file_of_prompts_give_the_same_data(prepare, tmp_path, name, content, columns):
    (tmp_path / name).write_bytes(content.encode())
    clean = prepare([{"prompt": "Red, or blue?"}, {"prompt": "Why?"}], "prompts")
    assert prepare(tmp_path / name, "prompts", columns=columns).fingerprint == clean.fingerprint


def test_unknown_columns_and_text_files_are_refused_with_a_hint(prepare, tmp_path):
    with pytest.raises(RefusedError, match=r"as in --columns prompt=task$"):
        prepare([{"id": 1, "task": "Q", "answer": "A"}], "prompts")
    (tmp_path / "a.txt").write_text("Why?\nHow?\n")
    with pytest.raises(RefusedError, match="For one prompt a line"):
        prepare(tmp_path / "a.txt", "prompts")


@pytest.mark.parametrize(("max_length", "new_tokens"), [(40, 0), (None, 472), (100, 472)])
def test_a_long_prompt_is_dropped_and_never_cut(prepare, max_length, new_tokens):
    around = len(tiny_tokenizer().apply_chat_template(chat(""), add_generation_prompt=True)["input_ids"])
    records = [{"prompt": "0" * length} for length in (41 - around, 0, 40 - around)]
    dataset = prepare(records, "prompts", new_tokens, max_length=max_length)
    assert dataset.summary() == "data.jsonl: 1 of 3 records kept (0 cut, 2 dropped); 40 tokens in prompts; longest 40."
    assert dataset[0].row == 2
    empty, long = dataset.warnings()
    assert "1 record dropped, with no prompt: line 2." in empty
    assert "1 record dropped, with a prompt over 40 tokens" in long


def test_new_tokens_that_fill_the_context_are_refused(prepare):
    with pytest.raises(RefusedError, match="--max-new-tokens 512 leaves no room"):
        prepare([{"prompt": "Q"}], "prompts", 512)


def test_the_fingerprint_covers_what_rewards_see_and_not_the_order_of_columns(load):
    record = {"prompt": "Q", "answer": "A", "level": 1}
    variants = [record, dict(reversed(record.items())), {**record, "answer": "B"}, {**record, "level": 2}]
    first, *others = (load([variant], form="prompts").fingerprint for variant in variants)
    assert [other == first for other in others] == [True, False, False]


def test_questions_stay_with_their_rows_and_hold_only_json(load, tmp_path):
    rows = [{"prompt": f"é{row}", "day": datetime.date(2020, 1, 1 + row % 9)} for row in range(300)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    questions = [example.question for example in load(tmp_path / "a.parquet", form="prompts")]
    assert [(each.prompt, each.columns["day"]) for each in questions] == [(r["prompt"], str(r["day"])) for r in rows]
    assert questions[-1].place == "a.parquet, record 300"
