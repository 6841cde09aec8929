"""Data as others have published it. The files are not part of the repository."""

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


@pytest.mark.parametrize("name", ROWS)
def test_preview_reads_every_row(model, capsys, name):
    columns = ["--columns", COLUMNS[name]] if name in COLUMNS else []
    status = main(["preview", "--model", str(model), "--data", str(FOLDER / name), *columns])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    assert re.search(rf"^records +{int(ROWS[name]):,} read", printed.out, re.MULTILINE)
    assert bool(re.search(r"^--- .*\((chosen|good|bad)\)", printed.out, re.MULTILINE)) == (name in NOT_FOR_SFT)


@pytest.mark.parametrize("name", sorted(ROWS.keys() - NOT_FOR_SFT))
def test_sft_takes_a_step(sft, model, name):
    run = sft(model=model, data=FOLDER / name, columns=COLUMNS.get(name), steps=1, batch_size=2, shuffle=False)
    assert run.info["data"]["rows"] == run.info["data"]["kept"] == int(ROWS[name])
    assert math.isfinite(run.metrics[0]["loss"])
