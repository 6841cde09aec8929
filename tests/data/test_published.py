"""Data as others have published it. The files are not part of the repository."""

import json
import math
import re
from pathlib import Path

import pytest
from tiny import save_tiny_model

from tunefork._cli import main

FOLDER = Path(__file__).parents[3] / "shared" / "data"
LISTING = FOLDER / "SOURCES.md"
ROWS = dict(re.findall(r"^\| `(.+?)` \| (\d+) \|", LISTING.read_text(), re.MULTILINE)) if LISTING.exists() else {}
COLUMNS = dict.fromkeys(["sentiment_yelp.tsv", "sentiment_amazon.tsv"], "prompt=0,completion=1")
COLUMNS |= dict.fromkeys(["banking77_train.csv", "banking77_test.csv"], "prompt=text,completion=category")
NOT_FOR_SFT = {
    "dpo_en_sharegpt.json",
    "hh_helpful_100.jsonl",
    "kto_en.json",
    "pandalm_pairs.jsonl",
    "politeness_preferences.json",
}

pytestmark = pytest.mark.skipif(not ROWS, reason="needs the published data files in ../shared/data")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The tiny tokenizer takes about a token for each byte."""
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=32768)


def test_every_file_is_listed():
    assert {file.name for file in FOLDER.iterdir()} == {*ROWS, LISTING.name}


# The longest file takes as long as all the others that run by default.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name == "banking77_train.csv")) for name in ROWS]
)
@pytest.mark.sampled(every=2)
def test_preview_reads_every_row(model, capsys, name):
    columns = ["--columns", COLUMNS[name]] if name in COLUMNS else []
    status = main(["preview", "--model", str(model), "--data", str(FOLDER / name), *columns])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    assert re.search(rf"^records +{int(ROWS[name]):,} read", printed.out, re.MULTILINE)
    assert bool(re.search(r"^--- .*\((chosen|good|bad)\)", printed.out, re.MULTILINE)) == (name in NOT_FOR_SFT)


@pytest.mark.parametrize("takes", ["pairs", "whole_pairs", "labels"])
@pytest.mark.parametrize("name", sorted(NOT_FOR_SFT - {"kto_en.json"}))
def test_every_pair_that_differs_is_kept(prepare, model, name, takes):
    dataset = prepare(FOLDER / name, takes, model=model)
    alike = {"politeness_preferences.json": 6, "hh_helpful_100.jsonl": 1}.get(name, 0)
    assert (dataset.counts.kept, dataset.counts.dropped, dataset.counts.cut) == (int(ROWS[name]) - alike, alike, 0)
    assert {example.labels for example in dataset} == {(True, False)}


def test_labelled_replies_keep_their_labels(prepare, model):
    records = json.loads((FOLDER / "kto_en.json").read_bytes())
    dataset = prepare(FOLDER / "kto_en.json", "labels", model=model)
    assert [example.labels for example in dataset] == [(record["label"],) for record in records]


def test_gsm8k_is_read_as_prompts(prepare, model):
    path = FOLDER / "gsm8k_test_300.jsonl"
    questions = [example.question for example in prepare(path, "prompts", 64, model=model)]
    records = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert [{"question": each.prompt, **each.columns} for each in questions] == records
    assert [each.answer for each in questions] == [record["answer"] for record in records]


@pytest.mark.parametrize("name", sorted(NOT_FOR_SFT))
def test_judged_replies_serve_as_prompts(prepare, model, name):
    dataset = prepare(FOLDER / name, "prompts", model=model)
    assert len(dataset) == int(ROWS[name])
    for question in (example.question for example in dataset):
        assert (bool(question.answer), question.messages[-1]["role"]) == (question.columns.get("label", True), "user")


@pytest.mark.parametrize("name", sorted(ROWS.keys() - NOT_FOR_SFT))
@pytest.mark.sampled(every=3)
def test_sft_takes_a_step(sft, model, name):
    run = sft(model=model, data=FOLDER / name, columns=COLUMNS.get(name), steps=1, batch_size=2, shuffle=False)
    assert run.info["data"]["rows"] == run.info["data"]["kept"] == int(ROWS[name])
    assert math.isfinite(run.metrics[0]["loss"])
