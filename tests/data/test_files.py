import json
import re

import pytest
from data_helpers import items_in, records_in, turns

from tunefork._core.errors import RefusedError
from tunefork._data.problems import BadRow
from tunefork._data.readers import json_files

RECORDS = [{"prompt": "Größe?\u2028", "completion": "two\nlines 🙂"}, {"prompt": "[1]", "completion": "{}"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
GOOD = '{"prompt": "Q", "completion": "A"}\n'


@pytest.fixture
def read(tmp_path):
    def read_content(content, columns=None):
        path = tmp_path / "data.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return records_in(path, columns)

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
def test_a_file_saved_in_another_way_gives_the_same_records(read, name):
    records = read(VARIANTS[name])
    assert list(map(turns, records)) == [list(record.values()) for record in RECORDS]
    assert [record.place.row for record in records] == [0, 1]


def test_a_number_keeps_its_spelling(read):
    assert read('{"question": "Q", "answer": 1.50}')[0].messages[-1]["content"] == "1.50"


BAD_FILES = [
    ("", "holds no records"),
    ("[]", "holds no records"),
    ("prompt,completion\nQ,A\n", "is not JSON or JSON Lines"),
    (GOOD.encode() + '{"text": "é"}'.encode("latin-1"), "line 2: not UTF-8"),
    (GOOD.encode("utf-16"), "not UTF-8"),
    (GOOD.encode("utf-16-le"), "line 1: a NUL character"),
    (GOOD + "{'prompt': 1}", "line 2: not valid JSON (expecting property name enclosed in double quotes at column 2)"),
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
    ('{"messages": [], "label": "spam"}', "To train without it, add --columns messages=messages"),
    ('{"messages": [], "videos": []}', "To train without it, add --columns messages=messages"),
    ('{"text": "Q", "label": 1}', "--columns prompt=text,completion=label"),
    ('{"prompt": "Q", "output": "A"}{"prompt": "Q", "output": "A", "label": false}', "it has 'label', which the first"),
    ('{"prompt": "Q", "output": "A", "label": true}{"prompt": "Q", "output": "A"}', "it lacks 'label'"),
    ('{"query": "Q", "chosen": "It is", "rejected": "It is not"}', "Name it, as in --columns prompt=query"),
    ('{"chosen": "Yes", "rejected": "No"}', "the pair has no prompt"),
    ('{"text": "a", "deep": ' + "[" * 70 + "]" * 70 + "}", "the limit is 64 levels"),
    ("[" + GOOD + ",{oops}]", "line 2: not valid JSON"),
    ('{"prompt": "Q", "output": "A", "history": ["P"]}', "[prompt, reply] pairs"),
    ('{"messages": "Q"}', "must be a list of messages"),
    ('{"messages": [{"session": "human"}]}', 'has no "role"'),
    ('{"messages": [{"role": "bot", "content": "A"}]}', "unknown role 'bot'"),
    ('{"messages": [{"role": "system", "content": "S"}], "system": "T"}', "both a system message and"),
    ('{"messages": [], "tools": "[{"}', "'tools' is not valid JSON"),
    (reply(contnet="A"), "message 2 of 'messages' has no \"content\""),
    (reply(content="A", weight=0.5), "must be 0 (not trained) or 1"),
    (reply(content=[{"type": "image_url"}]), "the assistant's and has an image"),
    (reply(tool_calls=[{"name": "f", "args": {"x": 1}}]), 'but no "arguments"'),
    (reply(tool_calls=["f"]), 'has no "function" with a "name"'),
    (reply(tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "is not valid JSON"),
    (reply(tool_calls=[{"name": "f", "arguments": [1]}]), "is a list, but must be an object"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, content, cause):
    with pytest.raises(RefusedError, match=f"data.jsonl.*{re.escape(cause)}"):
        read(content)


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


@pytest.mark.parametrize(
    "broken", ['{"prompt": "Q"', '{"prompt": [', "oops", "[1]", '{"prompt": "cut', '{"a": 1, "a": 2}']
)
def test_reading_goes_on_after_each_broken_line(tmp_path, broken):
    path = tmp_path / "data.jsonl"
    path.write_text(f"{GOOD}{broken}\n{broken}\n{GOOD}")
    items = items_in(path)
    assert [isinstance(item, BadRow) for item in items] == [False, True, True, False]
    assert [item.place.line - item.place.row for item in items] == [1] * 4


def test_reading_goes_on_after_a_broken_indented_object(tmp_path):
    good = json.dumps(RECORDS[1], indent=2)
    path = tmp_path / "data.json"
    path.write_text("\n".join([good, good.replace(",", ""), good]))
    assert [(isinstance(item, BadRow), item.place.line) for item in items_in(path)] == [
        (False, 1),
        (True, 5),
        (False, 9),
    ]


@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize("name", ["array", "indented array", "indented objects", "blank lines"])
def test_a_record_may_be_split_anywhere_between_reads(read, monkeypatch, name, size):
    expected = read(VARIANTS[name])
    monkeypatch.setattr(json_files, "_READ_AHEAD", size)
    monkeypatch.setattr("tunefork._data.readers.streams._BLOCK", size)
    assert read(VARIANTS[name]) == expected
