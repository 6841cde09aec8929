import gzip
import json
import re
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from data_helpers import items_in, records_in, turns
from pyarrow import feather, ipc, parquet
from tiny import write_jsonl

import tunefork
from tunefork._core.errors import RefusedError
from tunefork._data.in_memory import spill
from tunefork._data.schema.reading import Reading
from tunefork._data.sources import open_data_source

SHARED = Path(__file__).parents[3] / "shared" / "data"
RECORDS = [{"prompt": "Q", "completion": "A"}, {"prompt": "P", "completion": "B"}]
EXPECTED = [["Q", "A"], ["P", "B"]]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def write_arrow_stream(table, path):
    with ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "a.JSONL": lambda _, path: path.write_text(LINES),
    "a.Csv": lambda _, path: path.write_text("prompt,completion\nQ,A\nP,B\n"),
    "a.parquet": parquet.write_table,
    "a.feather": feather.write_feather,
    "a.arrow": write_arrow_stream,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_reads_with_and_without_gzip(tmp_path, name):
    path, packed = tmp_path / name, tmp_path / f"{name}.GZ"
    WRITERS[name](pa.Table.from_pylist(RECORDS), path)
    packed.write_bytes(gzip.compress(path.read_bytes()))
    assert list(map(turns, records_in(path))) == list(map(turns, records_in(packed))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.parquet", b"text", "as Parquet"),
        ("a.arrow", b"text, and more of it", "a.arrow"),
        ("a.jsonl.gz", b"text", "is not gzip"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "is damaged"),
        ("a.xls", b"PK", ".xls files are not read"),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RefusedError, match=cause):
        items_in(tmp_path / name)


def test_a_folder_is_read_in_order_and_names_what_it_leaves_out(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "latest.csv").write_text("question,answer\nR,C\n")
    (tmp_path / "a.jsonl").write_text(LINES)
    # An image is not listed, since records may name it.
    for name in ("README.md", "logo.png", "plan.pdf"):
        (tmp_path / name).write_text("other")
    source = open_data_source(str(tmp_path))
    assert [(record.place.row, turns(record)[0]) for record in source.records()] == [(0, "Q"), (1, "P"), (2, "R")]
    assert "2 left out as not data: 'README.md', 'plan.pdf'" in source.warnings[0]
    assert len(records_in(tmp_path / "**" / "*.csv")) == 1


def folder_of(root, names):
    """Each file has its own name as its prompt."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(root / name, [{"prompt": name, "completion": "A"}])
    return root


def test_a_folder_keeps_its_held_out_files_apart(tmp_path):
    trained = ["contest.jsonl", "dev_tools_train.jsonl", "train_test_split/a.jsonl", "values.jsonl"]
    held_out = ["Dev/train-0.jsonl", "faqTest.jsonl", "held-out.jsonl", "train_val.jsonl", "validation-00001.jsonl"]
    folder = folder_of(tmp_path / "test", trained + held_out)

    def prompts(name, split):
        source = open_data_source(str(name), Reading(split=split))
        return [turns(record)[0] for record in source.records()], " ".join(source.warnings)

    found, said = prompts(folder, "training")
    assert (found, all(name in said for name in held_out)) == (trained, True)
    assert prompts(folder, "held_out")[0] == held_out
    for split in ("training", "held_out"):
        assert len(prompts(folder / "*", split)[0]) == 9
        assert prompts(folder / "faqTest.jsonl", split) == (["faqTest.jsonl"], "")
        assert prompts(folder / "train_test_split", split) == (["train_test_split/a.jsonl"], "")


def test_a_topic_is_not_taken_for_a_split(tmp_path):
    trained = ["blood_test_results.jsonl", "dev_tools.jsonl", "faq.jsonl", "unit_tests.jsonl"]
    folder = folder_of(tmp_path / "set", [*trained, "test_faq.jsonl", "billing_val_set.jsonl"])
    assert [turns(each)[0] for each in open_data_source(str(folder), Reading(split="training")).records()] == trained


def test_only_training_leaves_out_a_folders_held_out_files(sft, llama, tmp_path):
    folder = folder_of(tmp_path / "set", ["train-0.jsonl", "train-1.jsonl", "test.jsonl"])
    info = sft(data=folder, eval_data=folder, steps=1).info
    assert (info["data"]["rows"], info["eval_data"]["rows"], len(tunefork.preview(model=llama, data=folder))) == (
        2,
        1,
        2,
    )
    assert tunefork.eval(llama, data=folder, device="cpu")["data"]["rows"] == 3
    tunefork.predict(llama, data=folder, out=tmp_path / "out.jsonl", max_new_tokens=1, device="cpu")
    assert (tmp_path / "out.jsonl").read_text().count("\n") == 3


def test_a_text_file_is_one_document_and_does_not_slip_in_among_conversations(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES)
    (tmp_path / "notes.txt").write_text("one\n\ntwo\n")
    assert [record.text for record in records_in(tmp_path / "*.txt")] == ["one\n\ntwo\n"]
    with pytest.raises(RefusedError, match=r"notes\.txt holds documents, but .* holds conversations"):
        items_in(tmp_path)


def test_the_fingerprint_follows_the_contents(tmp_path):
    for name, text in (("a.jsonl", LINES), ("b.jsonl", LINES), ("c.jsonl", LINES.replace("A", "C"))):
        (tmp_path / name).write_text(text)
    first, same, other = (open_data_source(str(path)).fingerprint() for path in sorted(tmp_path.iterdir()))
    assert first == same != other


@pytest.mark.parametrize("name", ["train", "data/train", "dtaa/train.jsonl", "./a/b", "a/b/c", "data/*.csv", ""])
def test_a_mistyped_path_is_no_such_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(RefusedError, match=r"no such file or folder\.$"):
        open_data_source(name)


@pytest.mark.parametrize(
    ("name", "subset", "split"),
    [("me/set", None, "train"), ("me/set:test", None, "test"), ("me/set:en:test", "en", "test")],
)
def test_a_hub_name_gives_the_subset_and_split(monkeypatch, name, subset, split):
    calls = []

    def load_dataset(*arguments, split):
        calls.append((*arguments, split))
        return datasets.Dataset.from_list(RECORDS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    source = open_data_source(name)
    assert source.fingerprint()
    assert list(map(turns, source.records())) == EXPECTED
    assert calls == [("me/set", subset, split)]


def test_a_name_that_is_nowhere_is_first_no_such_file(monkeypatch):
    def load_dataset(*arguments, split):
        raise ConnectionError("offline")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(RefusedError, match=r"^Cannot read me/set: no such file or folder\..*offline"):
        items_in("me/set")


def test_python_objects_are_spilled_under_a_name_from_their_contents(tmp_path):
    path = spill(RECORDS, tmp_path)
    assert spill(datasets.Dataset.from_list(RECORDS), tmp_path) == path
    assert list(tmp_path.iterdir()) == [path]
    assert turns(records_in(spill([{"prompt": "Q", "completion": np.int64(3)}], tmp_path))[0]) == ["Q", "3"]


@pytest.mark.parametrize(
    ("records", "cause"),
    [([{"kinds": {1, 2}}], "Record 1 .* type set"), (["a"], "is text"), ({"train": []}, "one split")],
)
def test_what_json_cannot_hold_is_refused_and_leaves_nothing(tmp_path, records, cause):
    with pytest.raises(RefusedError, match=cause):
        spill(records, tmp_path)
    assert not list(tmp_path.iterdir())


def test_arrow_adds_no_arguments_to_a_call(tmp_path):
    arguments = [{"city": "Oslo"}, {"days": 2}]
    rows = [{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": a}]}]} for a in arguments]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", spill(datasets.Dataset.from_list(rows), tmp_path)):
        assert [r.messages[0]["tool_calls"][0]["function"]["arguments"] for r in records_in(path)] == arguments


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.jsonl", "", '{"text": "%s"}\n', ""), ("a.json", "[", '{"text": "%s"},', "]"), ("a.csv", "text\n", "%s\n", "")],
)
def test_a_file_is_not_held_whole(tmp_path, name, start, row, end):
    (tmp_path / name).write_text(start + row % ("x" * 10_000) * 3000 + end)
    tracemalloc.start()
    try:
        count = sum(1 for _ in open_data_source(str(tmp_path / name)).records())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 3000
    assert peak < 10_000_000


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n"), ("a.txt", "")])
def test_an_endless_line_is_refused(tmp_path, name, start):
    (tmp_path / name).write_text(start + "x" * 66_000_000)
    with pytest.raises(RefusedError, match="limit of 64,000,000 characters"):
        items_in(tmp_path / name)
    (tmp_path / name).unlink()


def test_a_gzip_bomb_is_refused(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"\n" * 10_000_000) * 100)
    with pytest.raises(RefusedError, match="expands to over 700 times"):
        items_in(tmp_path / "a.jsonl.gz")


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public data sets in ../shared/data are absent")
@pytest.mark.slow
def test_public_data_sets_lose_no_record():
    counts = dict(re.findall(r"^\| `(\S+)` \| (\d+) ", (SHARED / "SOURCES.md").read_text(), re.MULTILINE))
    assert counts.keys() == {path.name for path in SHARED.iterdir()} - {"SOURCES.md"}
    for name, count in counts.items():
        columns = {"prompt": "0", "completion": "1"} if name.endswith(".tsv") else None
        columns = {"prompt": "text", "completion": "category"} if name.startswith("banking77") else columns
        assert len(records_in(SHARED / name, columns)) == int(count), name
