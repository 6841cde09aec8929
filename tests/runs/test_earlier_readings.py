"""A stopped run of an earlier release keeps its records, though today's readers would refuse or leave out some."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from oracles import column
from tiny import write_jsonl

import tunefork

FROZEN = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_a_run_keeps_a_folders_test_file_and_goes_without_the_columns_that_it_never_read(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN, tmp_path / "copy"))
    pairs = [json.loads(line) | {"facts": "Never read."} for line in Path("pairs.jsonl").read_text().splitlines()]
    (folder := Path("set [1]").absolute()).mkdir()
    write_jsonl(folder / "first.jsonl", pairs[:2])
    write_jsonl(folder / "test.jsonl", pairs[2:])
    config = Path("stopped-dpo/config.yaml")
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"data": str(folder)}))

    run = tunefork.resume("stopped-dpo")
    assert [stretch["until_step"] for stretch in run.info["earlier_stretches"]] == [3]
    assert run.config["router_loss"] == 0
    recorded = json.loads((FROZEN / "figures.json").read_text())["dpo"]["loss"]
    assert column(run, "loss") == pytest.approx(recorded, rel=1e-4)
    assert len(tunefork.preview(model=run.path, data=run.config["data"])) == 2 * len(pairs)
    with pytest.raises(tunefork.RefusedError, match="'facts' may be part"):
        tunefork.preview(model=run.path, data=pairs)


def test_a_run_of_this_release_is_read_as_it_is_stored(sft, tmp_path):
    (tmp_path / "set").mkdir()
    for name in ("train", "test"):
        write_jsonl(tmp_path / "set" / f"{name}.jsonl", [{"prompt": name, "completion": "A", "id": 1}])
    config = sft(data=tmp_path / "set", steps=1).config
    assert (config["data"], config["columns"]) == (str(tmp_path / "set"), None)
