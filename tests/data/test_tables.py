import csv
import json
import re

import pytest
from data_helpers import items_in, records_in, turns

from tunefork._core.errors import RefusedError
from tunefork._data.problems import BadRow
from tunefork._data.sources import open_data_source

TABLE = 'prompt,completion\n"Größe, bitte?","Say ""hi""\nand go"\nQ,007\n'
EXPECTED = [["Größe, bitte?", 'Say "hi"\nand go'], ["Q", "007"]]
POSITIONS = {"prompt": "0", "completion": "1"}


@pytest.fixture
def save(tmp_path):
    def save_text(text, name="data.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save_text


def delimited(delimiter):
    return re.sub(",(?! )", delimiter, TABLE)


VARIANTS = {
    "bom": "\ufeff" + TABLE,
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "semicolons": delimited(";"),
    "tabs": delimited("\t"),
    "declared": "sep=^\n" + delimited("^"),
    "header spelling": TABLE.replace("prompt,completion", " Prompt , COMPLETION"),
    "spaces after commas": delimited(", "),
    "blank rows": "\n" + TABLE.replace("\nQ", "\n\n,\nQ") + ",\n",
    "title": "Answers, second draft\n\n" + TABLE,
    "empty last column": TABLE.replace("completion", "completion,").replace("007", "007,"),
    "repeated header": TABLE.replace("\nQ", "\nprompt,completion\nQ"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_saved_in_another_way_gives_the_same_records(save, name):
    assert list(map(turns, records_in(save(VARIANTS[name])))) == EXPECTED


def test_a_title_is_named_in_a_warning(save):
    source = open_data_source(str(save(VARIANTS["title"])))
    assert [record.place.line for record in source.records()] == [4, 6]
    assert "Answers, second draft" in source.warnings[0]


@pytest.mark.parametrize("name", ["data.tsv", "data.TXT"])
def test_bare_quotes_between_tabs_are_text(save, name):
    texts = ['"Fine" it is, not', 'a 5" screen', '"never closed', "question", 'a "good" one']
    path = save("".join(f"{text}\t1\n" for text in texts), name)
    assert list(map(turns, records_in(path, POSITIONS))) == [[text, "1"] for text in texts]


def test_positions_do_not_train_a_header(save):
    assert list(map(turns, records_in(save(TABLE), POSITIONS))) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("It was fine.\t1\nAwful.\t0\n", "'It was fine.', '1', which names no known column"),
        ("It was fine.\t1\nAwful.\t0\n", "--columns prompt=0,completion=1"),
        ("title,body\nQ,A\n", "--columns prompt=title,completion=body"),
        ("prompt,output,output\nQ,A,B\n", "'output' more than once"),
        ("prompt,output\n", "holds no records"),
        ('prompt\toutput\n"Q\tA\nP"\tB\n', "line 2 (record 1): quotes join the lines up to 3"),
    ],
)
def test_a_doubtful_table_is_refused(save, text, cause):
    with pytest.raises(RefusedError, match=re.escape(cause)):
        records_in(save(text))


@pytest.mark.parametrize(
    ("row", "cause"), [("Q,A,B", "has 3 cells"), ("Q", "has 1 cell,"), ('Q,"open', "a quote"), ('"Q" x,A', "a quote")]
)
def test_a_bad_row_costs_no_other(save, row, cause):
    bad, *good = items_in(save(f'prompt,completion\n{row}\nP,R\n"S, T",U\n'))
    assert isinstance(bad, BadRow)
    assert cause in bad.cause
    assert list(map(turns, good)) == [["P", "R"], ["S, T", "U"]]


@pytest.mark.parametrize("header", [["messages", "note"], ["prompt", "completion"]])
def test_a_cell_may_hold_messages(tmp_path, header):
    answer = '{"role": "admin"}'
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": answer}]
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, [json.dumps(messages[: 2 if "note" in header else 1]), answer]])
    assert records_in(tmp_path / "data.csv")[0].messages == messages
