"""Files that could be misread without a sign."""

import json

import pytest
from tiny import write_jsonl

import tunefork
from tunefork._data.problems import BadRow
from tunefork._data.schema.reading import Reading
from tunefork._data.sources import open_data_source

ROW = {"prompt": "q", "completion": "a"}
ASKED, ANSWERED = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


def read(path, text=None, columns=None):
    if text is not None:
        path.write_text(text)
    source = open_data_source(str(path), Reading(columns))
    return list(source.records()), " ".join(source.warnings)


def test_a_held_out_folder_is_left_out_and_a_saved_dict_of_splits_refused(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        write_jsonl(tmp_path / split / "part-0.jsonl", [ROW])
    assert "1 left out as held-out data: 'test/part-0.jsonl'" in read(tmp_path)[1]
    (tmp_path / "dataset_dict.json").write_text("{}")
    with pytest.raises(tunefork.RefusedError, match="several splits"):
        read(tmp_path)


def test_what_map_left_in_a_saved_data_set_is_not_data(tmp_path):
    from datasets import Dataset, load_from_disk

    Dataset.from_list([ROW] * 3).save_to_disk(tmp_path)
    load_from_disk(tmp_path).map(lambda _: {"completion": "changed"})
    assert list(tmp_path.glob("cache-*"))
    assert len(read(tmp_path)[0]) == 3


def test_stray_quotes_never_join_rows_silently(tmp_path):
    records, warnings = read(tmp_path / "a.csv", 'prompt,completion\nq1,"Hello\nq2,b\nq3,it is 5"\nq4,d\n')
    assert (len(records), "first at line 2" in warnings) == (2, True)
    records, _ = read(tmp_path / "a.tsv", 'instruction\tinput\toutput\nq1\t\t"Hello\nq3\t\tit is 5"\nq4\t\td\n')
    assert "quotes join the lines" in records[0].cause


@pytest.mark.parametrize("between", ["\n", ", ", ",", " ", ",\n"])
def test_a_broken_indented_object_costs_one_row(tmp_path, between):
    objects = [json.dumps(ROW, indent=2)] * 4
    objects[1] = objects[1].replace('"q",', '"q"')
    records, _ = read(tmp_path / "a.json", between.join(objects))
    assert [isinstance(record, BadRow) for record in records] == [False, True, False, False]


@pytest.mark.parametrize("key", ["loss", "train", "training"])
def test_other_trainers_flags_keep_a_reply_untrained(tmp_path, key):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [ASKED, {**ANSWERED, key: False}, ASKED, ANSWERED]}])
    assert read(path)[0][0].replies == [3]


def test_context_columns_are_read_or_refused(tmp_path):
    (record,), _ = read(write_jsonl(tmp_path / "a.jsonl", [{"system_prompt": "Be brief.", **ROW}]))
    assert record.messages[0] == {"role": "system", "content": "Be brief."}
    with pytest.raises(tunefork.RefusedError, match="'context' may change what the record means"):
        read(write_jsonl(tmp_path / "b.jsonl", [{"messages": [ASKED, ANSWERED], "context": "c"}]))


def test_doubtful_values_get_a_warning(tmp_path):
    labelled_later = write_jsonl(tmp_path / "b.jsonl", [ROW, {**ROW, "label": False}])
    assert "'label' is not read" in read(labelled_later, columns={"completion": "completion"})[1]
    assert (
        "If it is a header" in read(tmp_path / "c.csv", "Question,Reply\nq,a\n", {"prompt": "0", "completion": "1"})[1]
    )


def test_an_empty_prompt_and_records_with_a_held_out_prompt_are_counted(sft, capsys):
    sft(data=[ROW, {**ROW, "prompt": ""}], eval_data=[ROW, {**ROW, "completion": "b"}])
    warnings = capsys.readouterr().err
    assert "1 record kept with an empty message from the user" in warnings
    assert "1 training record with the prompt of a held-out one will not be trained" in warnings
