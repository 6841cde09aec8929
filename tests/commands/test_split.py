"""`split` loses no record, keeps near-duplicates together, and writes files that are read as their source was."""

import json
import random
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from datetime import date
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from data_helpers import chat
from pyarrow import parquet
from tiny import write_jsonl
from vision import noise

import tunefork
from tunefork._cli import main
from tunefork._config.types import column_pairs
from tunefork._data import similarity
from tunefork._data.schema.images import sources_of
from tunefork._data.schema.reading import Reading
from tunefork._data.schema.records import sides_of
from tunefork._data.sources import open_data_source
from tunefork._data.words import Words

GSM8K = Path(__file__).parents[3] / "shared" / "data" / "gsm8k_train_1500.jsonl"
INSTRUCTION = "Read the text below with care, think about what its writer wants, and answer in one short line. " * 3


def lines_of(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


@pytest.fixture
def split(tmp_path):
    """The result, and the rows of both sides."""

    def divide(records, **settings):
        data = write_jsonl(tmp_path / "data.jsonl", records)
        result = tunefork.split(data=data, out=tmp_path / "out", overwrite=True, **settings)
        return result, *(lines_of(tmp_path / "out" / name) for name in ("train.jsonl", "test.jsonl"))

    return divide


def sentence(chance, length=12):
    return " ".join("".join(chance.choices("abcdefghiklmnoprstu", k=5)) for _ in range(length))


def problems(count, seed=0):
    chance = random.Random(seed)
    return [
        {"question": f"Mia has {row + 2} {sentence(chance)}, and Mia {sentence(chance)}?", "answer": sentence(chance)}
        for row in range(count)
    ]


def with_other_name(text):
    names = Counter(re.findall(r"\b[A-Z][a-z]+\b", text))
    return re.sub(rf"\b{names.most_common(1)[0][0]}\b", "Quentin", text) if names else text


CHANGES = [
    str.upper,
    lambda text: text.replace(" ", "  ").replace(". ", ".\n"),
    lambda text: re.sub(r"[,.?']", "", text) + "!",
    with_other_name,
    lambda text: re.sub(r"\d+", lambda number: str(int(number[0]) + 7), text, count=1),
    lambda text: text + " Explain each step of your work.",
    lambda text: "It was a rainy day in the town. " + text,
]


def with_planted(originals, count):
    records = [each | {"family": row} for row, each in enumerate(originals)]
    chance = random.Random(0)
    for record in chance.sample(records, len(records)):
        changed = CHANGES[len(records) % len(CHANGES)](record["question"])
        if changed != record["question"] and len(records) < len(originals) + count:
            records.append(record | {"question": changed})
    return chance.sample(records, len(records))


@pytest.mark.parametrize("source", ["generated", "gsm8k"])
def test_no_planted_near_duplicate_is_separated_and_no_problem_dropped(split, source):
    if source == "gsm8k" and not GSM8K.exists():
        pytest.skip("needs GSM8K in ../shared/data")
    originals = lines_of(GSM8K) if source == "gsm8k" else problems(400)
    records = with_planted(originals, 200)
    assert len(records) == len(originals) + 200
    # At a share of a half, a pair that was not found is separated every second time.
    for share, seed in ((0.1, 0), (0.5, 1)):
        result, train, test = split(records, test_share=share, seed=seed)
        assert sorted(map(json.dumps, train + test)) == sorted(map(json.dumps, records))
        assert {each["family"] for each in train}.isdisjoint(each["family"] for each in test)
        assert len(test) == round(share * len(records))
    # GSM8K has one such pair of its own.
    assert result["groups"]["records"] == 400 + 2 * (source == "gsm8k")


def test_the_groups_are_those_of_comparing_every_pair():
    chance = random.Random(0)
    texts = [sentence(chance, 30).split() for _ in range(100)]
    texts += [[sentence(chance, 1) if chance.random() < 0.15 else word for word in text] for text in texts]
    sets = [{*text, *pairwise(text)} for text in texts]
    expected = {
        (a, b) for a, b in combinations(range(200), 2) if len(sets[a] & sets[b]) >= 0.6 * len(sets[a] | sets[b])
    }
    found = similarity.similar_pairs(Words.of((" ".join(text), 0) for text in texts))
    assert set(map(tuple, np.sort(found, axis=0).T.tolist())) == expected
    assert 30 < len(expected) < 80


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text, row: {"system": INSTRUCTION, "prompt": text},
        lambda text, row: {"prompt": f"{INSTRUCTION}Text: {text}\nAnswer:"},
        lambda text, row: {"prompt": f"{INSTRUCTION}{text.split()[0]}"},
        lambda text, row: {"prompt": f"Translate to French: {text.split()[0]}"},
        lambda text, row: {"instruction": sentence(random.Random(-1 - row % 12), 40), "input": text},
        lambda text, row: {"prompt": f"{sentence(random.Random(-1 - row % 12), 7)} {text.split()[0]}"},
        lambda text, row: {"prompt": f"{INSTRUCTION * 20}{text} {INSTRUCTION * 20}"},
        lambda text, row: {"prompt": " ".join(random.Random(row).choices("0123456789", k=200))},
        lambda text, row: {"prompt": "Write a poem."},
    ],
    ids=["system", "template", "one word", "short", "many tasks", "many short tasks", "long", "digits", "one prompt"],
)
def test_shared_wording_makes_no_near_duplicates(split, wrap):
    chance = random.Random(0)
    records = [wrap(sentence(chance, 6), row) | {"completion": sentence(chance)} for row in range(300)]
    result, _, test = split(records)
    assert (result["groups"]["count"], result["conflicts"], len(test)) == (0, 0, 30)


def test_near_duplicates_are_found_inside_a_template_and_in_text_without_spaces(split):
    records = [each | {"question": INSTRUCTION + each["question"]} for each in problems(40)]
    records.append(records[0] | {"question": with_other_name(records[0]["question"].replace("Mia", "Ann"))})
    records += [{"question": f"{name}有三个苹果。他又买了五个苹果。现在一共有几个", "answer": "八"} for name in "甲乙"]
    assert split(records)[0]["groups"] == {"count": 2, "records": 4, "largest": 2}


def test_a_large_cluster_stays_whole_and_costs_no_comparison_of_every_pair(split, monkeypatch):
    compared, jaccard = [], similarity._jaccard
    monkeypatch.setattr(similarity, "_jaccard", lambda a, b: compared.append(len(a)) or jaccard(a, b))
    text = sentence(random.Random(1), 20)
    cluster = [{"question": f"{text} {row} {text[::-1]}", "answer": "So."} for row in range(200)]
    assert split(problems(2000) + cluster)[0]["groups"] == {"count": 1, "records": 200, "largest": 200}
    assert sum(compared) < 600


def test_only_true_duplicates_and_bad_rows_are_dropped_and_each_is_listed(split, tmp_path):
    records = [{"id": row, "source": "a"} | each for row, each in enumerate(problems(10))]
    copy, bad = dict(reversed(records[0].items())) | {"id": 77}, records[3] | {"question": None}
    differing = [records[1] | {"source": "b"}, records[2] | {"answer": "Other"}]
    with pytest.raises(tunefork.RefusedError, match=r"line 14: 'question' is null.*--skip-bad-rows"):
        split([*records, copy, *differing, bad])
    assert not (tmp_path / "out").exists()
    result, train, test = split([*records, copy, *differing, bad], skip_bad_rows=True)
    assert (result["rows"], len(train + test), result["dropped"]) == (14, 12, {"duplicates": 1, "bad_rows": 1})
    first, second = lines_of(tmp_path / "out/dropped.log")
    data = tmp_path / "data.jsonl"
    assert first == {"place": f"{data}, line 11", "reason": f"a duplicate of {data}, line 1", "row": copy}
    assert (second["row"], "'question' is null" in second["reason"]) == (bad, True)
    assert lines_of(tmp_path / "out/conflicts.log") == [
        {"places": [f"{data}, line 3", f"{data}, line 13"], "rows": [records[2], differing[1]]}
    ]


@pytest.mark.parametrize(
    ("first", "other", "opposite"),
    [
        ({"completion": "A", "label": True}, {"completion": "B", "label": False}, {"completion": "A", "label": False}),
        ({"chosen": "A", "rejected": "B"}, {"chosen": "A", "rejected": "C"}, {"chosen": "B", "rejected": "A"}),
    ],
)
def test_judged_replies_conflict_only_where_they_are_judged_both_ways(split, first, other, opposite):
    records = [{"prompt": each["question"]} | first for each in problems(10)]
    assert [split([*records, records[0] | more])[0]["conflicts"] for more in (other, opposite)] == [0, 1]


@pytest.mark.parametrize("seed", range(3))
def test_labels_are_divided_in_proportion_and_rare_ones_reach_both_sides(split, seed, capsys):
    labels = ["usual"] * 150 + ["other"] * 44 + ["rare"] * 3 + ["rarer"] * 2 + ["single"]
    records = [each | {"answer": label} for each, label in zip(problems(200), labels, strict=True)]
    result, _, test = split(records, seed=seed)
    held = Counter(each["answer"] for each in test)
    assert (len(test), held["rare"], held["rarer"], held["single"]) == (20, 1, 1, 0)
    assert held["usual"] in (14, 15)
    assert result["labels"]["rare"] == {"train": 2, "test": 1}
    assert "No test record has the label 'single'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "label", "columns"),
    [("text", "label", None), ("text", "intent", None), ("sentence", "class", None), ("a", "b", "text=a,label=b")],
)
def test_a_classifiers_labels_are_divided_in_proportion(split, text, label, columns):
    records = [{text: each["question"], label: int(row < 10)} for row, each in enumerate(problems(50))]
    result, train, test = split([*records, records[0] | {label: 0}], columns=columns, test_share=0.2)
    assert (Counter(each[label] for each in test), len(train), result["conflicts"]) == ({0: 8, 1: 2}, 41, 1)


@pytest.mark.parametrize(
    "record",
    [
        lambda query, text, n: {"query": query, "positive": text, "negatives": ["no"]},
        lambda query, text, n: {"question": query, "passage": text},
        lambda query, text, n: {"anchor": query, "document": text, "score": n / 2},
        lambda query, text, n: {"sentence1": query, "sentence2": text, "label": n},
    ],
    ids=["embed", "question", "rerank", "pairs"],
)
def test_a_querys_documents_stay_on_one_side_and_do_not_conflict(split, record):
    chance = random.Random(0)
    records = [record(each["question"], sentence(chance, 30), n) for each in problems(20) for n in range(3)]
    result, train, test = split(records, test_share=0.5)
    queries = [{next(iter(each.values())) for each in side} for side in (train, test)]
    assert (list(map(len, queries)), len(test), result["conflicts"]) == ([10, 10], 30, 0)
    assert sorted(map(json.dumps, train + test)) == sorted(map(json.dumps, records))


def test_a_heads_bad_rows_and_misspelled_columns_are_named(split, tmp_path):
    records = [
        {"text": each["question"], "label": "ab"[row % 2] if row else None} for row, each in enumerate(problems(9))
    ]
    with pytest.raises(tunefork.RefusedError, match="line 1: 'label' is null"):
        split(records)
    assert split(records, skip_bad_rows=True)[0]["dropped"]["bad_rows"] == 1
    assert lines_of(tmp_path / "out/dropped.log")[0]["row"] == records[0]
    with pytest.raises(tunefork.RefusedError, match="Did you mean label"):
        split(records, columns="query=text,positive=lable")


def test_operators_tell_prompts_apart_and_hyphens_do_not():
    texts = [
        "a + b",
        "a - b",
        "a*b",
        "a < b",
        "a > b",
        "é + 3",
        "é - 3",
        "a-b",
        "a well-known one",
        "A **well** known *one*",
    ]
    found = similarity.similar_pairs(Words.of((text, 0) for text in texts))
    assert set(map(tuple, np.sort(found, axis=0).T.tolist())) == {(1, 7), (8, 9)}


def write_parquet(path, rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def text_file(line, head="", encoding="utf-8"):
    return lambda path: path.write_text(head + "".join(line.replace("@", word) for word in WORDS), encoding)


WORDS = ["één", "twee", "drie", "vier", "vijf", "zes"]
QAS = [{"text": word, "qas": [{"q": f"{word} {n}", "a": n} for n in range(2)]} for word in WORDS]
FILES = {
    "semicolons.csv": (text_file('@;"a;\n@";007\n', "prompt;completion;code\n"), {}),
    "headless.tsv": (text_file("@\tyes\n"), {"columns": "prompt=0,completion=1"}),
    "windows.csv": (text_file("@,€\n", "prompt,completion\n", "cp1252"), {"encoding": "cp1252"}),
    "wide.csv": (text_file("@,語\n", "prompt,completion\n", "utf-16"), {"encoding": "utf-16"}),
    "cells.csv": (text_file('@,"{""role"": ""assistant"", ""content"": ""@""}"\n', "prompt,completion\n"), {}),
    "template.csv": (text_file("@,b\n", "x,y\n"), {"columns": "completion=y", "prompt_template": "Say {x}"}),
    "numbers.jsonl": (text_file('{"prompt": "@\u2028", "completion": 1.50}\n'), {}),
    "documents.jsonl": (text_file('{"text": "@"}\n'), {}),
    "prompts.jsonl": (text_file('{"prompt": "@", "answer": ["a", "b"]}\n'), {}),
    "pairs.jsonl": (text_file('{"prompt": "@", "chosen": "a", "rejected": "b"}\n'), {}),
    "instances.jsonl": (text_file('{"instruction": "@", "instances": [{"output": "a"}, {"output": "b"}]}\n'), {}),
    "nested.json": (
        lambda path: path.write_text(json.dumps({"data": QAS})),
        {"columns": "prompt=data.qas.q,completion=data.qas.a"},
    ),
    "chats.parquet": (
        lambda path: write_parquet(path, [{"messages": chat(word, "Ja"), "date": date(2020, 1, 2)} for word in WORDS]),
        {},
    ),
}


def as_trained(paths, as_prompts=False, columns=None, **options):
    reading = Reading(column_pairs(columns), **options)
    records = (each for path in paths for each in open_data_source(str(path), reading).records(as_prompts))
    return [[replace(side, place=None) for side, _ in sides_of(record)] for record in records]


@pytest.mark.parametrize("name", FILES)
def test_the_two_files_give_the_sources_records_under_the_same_flags(name, tmp_path):
    write, options = FILES[name]
    write(tmp_path / name)
    tunefork.split(data=tmp_path / name, out=tmp_path / "out", test_share=0.34, **options)
    written = [tmp_path / "out/train.jsonl", tmp_path / "out/test.jsonl"]
    before, after = (as_trained(paths, name == "prompts.jsonl", **options) for paths in ([tmp_path / name], written))
    assert sorted(map(repr, after)) == sorted(map(repr, before))
    assert len(as_trained([tmp_path / "out"], name == "prompts.jsonl", **options)) == len(before) * 2 // 3


@pytest.mark.parametrize("form", ["column", "metadata", "part", "cell", "named", "bytes", "python"])
def test_images_are_found_from_the_new_folder_and_tell_equal_prompts_apart(form, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    names, asked, columns = [f"{row}.png" for row in range(6)], {"question": "Which?", "answer": "This"}, None
    for row, name in enumerate(names):
        noise(row).save(folder / name)
    if form == "metadata":
        data = write_jsonl(folder / "metadata.jsonl", [asked | {"file_name": name} for name in names])
    elif form in ("part", "cell"):
        chats = [chat([{"type": "image", "image": name}, {"type": "text", "text": name}], "This") for name in names]
        data = write_jsonl(folder / "a.jsonl", [{"messages": json.dumps(c) if form == "cell" else c} for c in chats])
    elif form in ("bytes", "python"):
        data = [asked | {"image": {"bytes": (folder / name).read_bytes()}} for name in names]
        if form == "bytes":
            write_parquet(folder / "a.parquet", data)
            data = folder / "a.parquet"
    else:
        data = write_jsonl(folder / "a.jsonl", [asked | {"image": name} for name in names])
        columns = "prompt=question,completion=answer" if form == "named" else None
    out = tmp_path / "deep/out"
    assert tunefork.split(data=data, out=out, columns=columns)["groups"]["count"] == 0
    read = as_trained(out.glob("*.jsonl"), columns=columns, model_takes_images=True)
    images = [image for (side,) in read for image in sources_of(side.messages)]
    assert {type(each) is bytes for each in images} == {form in ("bytes", "python")}
    contents = [each if type(each) is bytes else each.read_bytes() for each in images]
    assert sorted(contents) == sorted((folder / name).read_bytes() for name in names)


def test_what_cannot_be_split_is_refused(split, tmp_path):
    with pytest.raises(tunefork.RefusedError, match="one record or its duplicates"):
        split(problems(1) * 3)
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat(word, "Ja")} for word in WORDS])
    with pytest.raises(tunefork.RefusedError, match=r"chats.jsonl, line \d would not be read the same"):
        tunefork.split(data=[write_jsonl(tmp_path / "a.jsonl", problems(6)), chats], out=tmp_path / "out")
    with pytest.raises(tunefork.RefusedError, match=r"the image .*gone.png is no file"):
        split([problems(1)[0] | {"image": "gone.png"}])


def test_no_input_and_no_file_of_the_users_is_replaced(split, tmp_path):
    data, out = tmp_path / "data.jsonl", tmp_path / "out"
    _, train, _ = split(problems(20))
    for settings, cause in [
        ({"data": data, "out": out}, "already holds a split"),
        ({"data": out / "train.jsonl", "out": out, "overwrite": True}, "would replace"),
        ({"data": data, "out": tmp_path, "overwrite": True}, "did not write"),
        ({"data": out, "out": out / "again"}, "each record twice"),
    ]:
        with pytest.raises(tunefork.RefusedError, match=cause):
            tunefork.split(**settings)
    assert lines_of(out / "train.jsonl") == train == split(problems(20))[1] != split(problems(20), seed=1)[1]
    (out / "notes.txt").write_text("mine")
    with pytest.raises(tunefork.RefusedError, match=r"notes\.txt"):
        split(problems(20))


def test_the_command_says_what_it_did(tmp_path, capsys):
    records = problems(10)
    data = write_jsonl(tmp_path / "data.jsonl", [*records, records[0], records[1] | {"answer": "Other"}])
    assert main(["split", "--data", str(data), "--out", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    for part in ("test.jsonl: 1 record", "Dropped 1 duplicate", "2 records with equal", "1 prompt with conflicting"):
        assert part in printed


@pytest.mark.slow
def test_another_process_draws_the_same_split_without_torch(split, tmp_path):
    _, train, _ = split(with_planted(problems(50), 20))
    code = "import sys, tunefork; tunefork.split(data='data.jsonl', out='again'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert lines_of(tmp_path / "again/train.jsonl") == train
