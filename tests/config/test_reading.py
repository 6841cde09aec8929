"""Settings from a YAML file, from flags and from keywords."""

import pytest
import torch
from oracles import column, flat, saved_weights

import tunefork
from tunefork._cli import main


def test_a_runs_config_repeats_it_and_flags_override_it(sft, tmp_path):
    first = sft(seed=3, steps=3, rank=2)
    config = str(first.path / "config.yaml")
    assert main(["sft", "--config", config, "--out", str(tmp_path / "again")]) == 0
    assert torch.equal(flat(saved_weights(first)), flat(saved_weights(tunefork.Run(tmp_path / "again"))))
    assert column(tunefork.sft(config=config, out=tmp_path / "short", epochs=1), "step") == [1, 2]


def test_an_unknown_setting_is_refused_in_a_file_and_in_python(llama, records, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("\ufeffBatch-Size: 2\nshedule: linear\n")
    assert main(["sft", "--model", str(llama), "--data", str(records), "--config", "mine.yaml"]) == 2
    assert "Unknown setting 'shedule' in mine.yaml. Did you mean schedule?" in capsys.readouterr().err
    with pytest.raises(tunefork.RefusedError, match="Did you mean epochs"):
        tunefork.sft(model="m", data="d", epoch=2)
    with pytest.raises(tunefork.RefusedError, match="--data is required"):
        tunefork.sft(model="m")


def test_a_file_gets_an_answer_that_it_can_hold_and_a_word_near_nothing_gets_none(tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text("peft_config: lora\n")
    with pytest.raises(tunefork.RefusedError, match=r"Did you mean adapter\?"):
        tunefork.sft(config=config)
    with pytest.raises(tunefork.RefusedError, match=r"^Unknown setting 'zebra'\.$"):
        tunefork.sft(zebra=1)
