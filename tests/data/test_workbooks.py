"""What spreadsheets save: error cells, and data on one of several sheets."""

import pytest
from data_helpers import items_in, records_in, turns
from openpyxl import Workbook

from tunefork._core.errors import RefusedError
from tunefork._data.problems import BadRow
from tunefork._data.schema.reading import Reading
from tunefork._data.sources import open_data_source

TABLE = [["prompt", "completion"], ["Q", "A"]]
NOTES = [["About this file"], ["prompt", "What the customer asks"]]


def save(path, **sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#NAME?", "#WERT!", "Err:502"])
def test_an_error_in_a_cell_that_is_used_is_a_bad_row(tmp_path, error):
    rows = [["prompt", "completion", "score"], ["Q", error, "1"], [error, "A", "1"], ["#WOW!", f"It is {error}", error]]
    (tmp_path / "a.csv").write_text("\n".join(map(",".join, rows)))
    for path in (tmp_path / "a.csv", save(tmp_path / "a.xlsx", Data=rows)):
        first, second, good = items_in(path)
        assert f"'completion' is the spreadsheet error {error}" in first.cause
        assert (isinstance(second, BadRow), turns(good)) == (True, ["#WOW!", f"It is {error}"])
        assert turns(records_in(path, {"verbatim": "prompt+completion"})[0]) == ["Q", error]
        templated = open_data_source(str(path), Reading(prompt_template="{score}")).records()
        assert "'score' is the spreadsheet error" in list(templated)[-1].cause


def test_a_formula_without_a_saved_value_is_a_bad_row(tmp_path):
    path = save(tmp_path / "a.xlsx", Data=[["prompt", "input", "completion"], ["Q", "=1+1", "A"], ["Q", None, "A"]])
    assert [isinstance(item, BadRow) for item in items_in(path)] == [True, False]
    assert turns(records_in(path, {"verbatim": "input"})[0]) == ["Q", "A"]


def test_the_sheet_with_the_header_is_read(tmp_path):
    source = open_data_source(str(save(tmp_path / "a.xlsx", Notes=NOTES, Data=TABLE)))
    assert list(map(turns, source.records())) == [["Q", "A"]]
    assert "only the sheet 'Data' is read, and not 'Notes'" in source.warnings[0]
    path = save(tmp_path / "b.xlsx", Other=TABLE, Data=[["title", "body"], ["T", "B"]])
    assert turns(records_in(path, {"prompt": "title", "completion": "body"})[0]) == ["T", "B"]


@pytest.mark.parametrize(
    ("first", "second", "columns"),
    [
        ([TABLE[0], ["Old", "A"]], TABLE, {}),
        (NOTES, TABLE[1:], {"prompt": "0", "completion": "1"}),
    ],
)
def test_sheets_that_could_each_hold_the_data_are_named(tmp_path, first, second, columns):
    path = save(tmp_path / "a.xlsx", First=first, Second=second)
    with pytest.raises(RefusedError, match=r"each of the sheets 'First', 'Second' .*sheet=First"):
        records_in(path, columns)
    assert list(map(turns, records_in(path, columns | {"sheet": "second"}))) == [["Q", "A"]]
    with pytest.raises(RefusedError, match="Its sheets are 'First', 'Second'"):
        records_in(path, columns | {"sheet": "Third"})


def test_a_workbook_beside_other_data_is_left_out_only_as_its_original(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\nQ,A\n")
    save(tmp_path / "a.xlsx", Data=TABLE)
    assert len(records_in(tmp_path)) == 1
    save(tmp_path / "more.xlsx", Data=TABLE)
    with pytest.raises(RefusedError, match=r"'more\.xlsx' beside other data files"):
        records_in(tmp_path)
