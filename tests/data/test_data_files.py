import json
import re
from pathlib import Path

import pytest
from tiny import tiny_tokenizer

from tunefork._data import load_dataset, read_records
from tunefork._errors import RefusedError

SHARED = Path(__file__).parents[3] / "shared" / "data"
RECORDS = [{"prompt": "Größe?\u2028", "completion": "two\nlines 🙂"}, {"prompt": "[1]", "completion": "{}"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
GOOD = '{"prompt": "Q", "completion": "A"}\n'


@pytest.fixture
def read(tmp_path):
    def read_content(content, columns=None):
        path = tmp_path / "data.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_records(path, columns)

    return read_content


def reply(**fields):
    return json.dumps({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", **fields}]})


VARIANTS = {
    "bom": "\ufeff" + LINES,
    "crlf": LINES.replace("\n", "\r\n"),
    "blank lines": "\n \n" + LINES.replace("\n", "\n\n"),
    "no last newline": LINES.rstrip(),
    "column spelling": LINES.replace('"prompt"', '" Prompt"', 1).replace('"completion"', '"COMPLETION "'),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented objects": "\n".join(json.dumps(record, indent=4) for record in RECORDS),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_saved_in_another_way_gives_the_same_tokens(read, load, name):
    dataset = load_dataset(read(VARIANTS[name]), tiny_tokenizer(), None, ())
    assert dataset.fingerprint == load(RECORDS).fingerprint
    assert [example.row for example in dataset] == [0, 1]


def test_a_number_keeps_its_spelling(read):
    assert read('{"question": "Q", "answer": 1.50}').items[0].messages[-1]["content"] == "1.50"


BAD_FILES = [
    ("", "holds no records"),
    ("[]", "holds no records"),
    ("prompt,completion\nQ,A\n", "is not JSON or JSON Lines"),
    (GOOD.encode() + '{"text": "é"}'.encode("latin-1"), "line 2: not UTF-8"),
    (GOOD.encode("utf-16"), "not UTF-8"),
    (GOOD + "{'prompt': 1}", "line 2, column 2: not valid JSON"),
    (GOOD + '{"prompt": "Q"\n' + GOOD, "line 2: not valid JSON"),
    ("[" + GOOD, "ends before the array's closing bracket"),
    (GOOD + "[" * 200_000, "line 2: the record is nested too deeply"),
    (GOOD + '{"prompt": "\\ud83d", "completion": "A"}', "line 2: '\\ud83d' is half of a character"),
    ('{"text": ' + "1" * 5000 + "}", "too many digits"),
    ('{"text": "a", "text": "b"}', "'text' appears more than once"),
    ('["a"]', "the record is text, but must be an object"),
    (f'[{GOOD.strip()}, {{"prompt": "Q", "completion": null}}]', "line 1 (record 2): 'completion' is null"),
    ('{"prompt": "Q", "completion": NaN}', "'completion' is null"),
    ('{"prompt": {}, "completion": "A"}', "'prompt' is an object, but must be text"),
    ('{"prompt": "Q", "completion": true}', "'completion' is true"),
    (GOOD + '\n{"prompt": "Q"}', "line 3 (record 2): it lacks 'completion'"),
    ('{"prompt": "Q", "input": "", "output": "A"}{"prompt": "Q", "inptu": "C", "output": "A"}', "it lacks 'input'"),
    ('{"text": "a"}{"text": "a", "response": "b"}', "it has 'response', which the first record lacks"),
    ('{"id": 1, "my q": "Q", "a": "A"}', "--columns 'prompt=my q,completion=a'"),
    ('{"text": "Q", "response": "A"}', "--columns prompt=text,completion=response or --columns text=text"),
    ('{"instruction": "Q", "output": "A", "text": "QA"}', "prompt=instruction,completion=output or --columns text="),
    ('{"prompt": "Q", "answer": "A", "response": "B"}', "each of 'answer', 'response' could be the completion"),
    ('{"messages": [], "label": false}', "To train without it, add --columns messages=messages"),
    ('{"prompt": "Q", "output": "A", "history": ["P"]}', "[prompt, reply] pairs"),
    ('{"messages": "Q"}', "must be a list of messages"),
    ('{"messages": [{"from": "human"}]}', 'has no "role"'),
    ('{"messages": [{"role": "bot", "content": "A"}]}', "unknown role 'bot'"),
    ('{"messages": [{"role": "system", "content": "S"}], "system": "T"}', "both a system message and"),
    ('{"messages": [], "tools": "[{"}', "'tools' is not valid JSON"),
    (reply(contnet="A"), "message 2 of 'messages' has no \"content\""),
    (reply(content="A", weight=0.5), "must be 0 (not trained) or 1"),
    (reply(content=[{"type": "image_url"}]), "Only text can be trained"),
    (reply(function_call={"name": "f"}), 'Use "tool_calls"'),
    (reply(tool_calls=["f"]), 'has no "function" with a "name"'),
    (reply(tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "is not valid JSON"),
    (reply(tool_calls=[{"name": "f", "arguments": [1]}]), "is a list, but must be an object"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, content, cause):
    with pytest.raises(RefusedError, match=f"data.jsonl.*{re.escape(cause)}"):
        read(content)


@pytest.mark.parametrize("name", ["missing.jsonl", "."])
def test_a_path_that_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(RefusedError, match="Cannot read"):
        read_records(tmp_path / name, None)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"reply": "completion"}, "has no role 'reply'"),
        ({"prompt": "promt"}, "Did you mean prompt?"),
        ({"prompt": "prompt", "question": "prompt"}, "gives the prompt twice"),
        ({"text": "prompt", "completion": "completion"}, "cannot combine"),
    ],
)
def test_a_bad_columns_option_is_refused(read, columns, cause):
    with pytest.raises(RefusedError, match=re.escape(cause)):
        read(GOOD, columns)


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public data sets in ../shared/data are absent")
@pytest.mark.parametrize(
    ("name", "columns", "rows"),
    [
        ("oasst1_en_validation.jsonl", None, 418),
        ("alpaca_format_instructions.json", None, 1100),
        ("gsm8k_test_300.jsonl", None, 300),
        ("openai_toy_chat.jsonl", None, 5),
        ("hh_helpful_100.jsonl", {"completion": "chosen"}, 100),
    ],
)
def test_public_data_sets_lose_no_record(name, columns, rows):
    counts = load_dataset(read_records(SHARED / name, columns), tiny_tokenizer(), None, ()).counts
    assert counts.rows == counts.kept == rows
