"""Training says which held-out records are near-duplicates of its own."""

import random

import pytest
from tiny import write_jsonl

from tunefork._data import overlap
from tunefork._job.job import open_job
from tunefork._job.tokenised import tokenise_for_training
from tunefork._objectives.methods import METHODS


def texts(count):
    chance = random.Random(0)
    return [" ".join(str(chance.randrange(10_000)) for _ in range(12)) for _ in range(count)]


@pytest.fixture
def start(llama, tmp_path, capsys):
    """What a run says before it loads weights."""

    def said(prompts, held_out=None, column="prompt", **settings):
        for name, own in (("data", prompts), ("eval_data", held_out)):
            if own:
                records = [{column: text} | ({"completion": "Yes"} if column == "prompt" else {}) for text in own]
                settings[name] = write_jsonl(tmp_path / f"{name}.jsonl", records)
        tokenise_for_training(open_job(METHODS["sft"].settings(model=llama, **settings), "replies"), "replies")
        return capsys.readouterr().err

    return said


@pytest.mark.parametrize("settings", [{"weights": "2"}, {"column": "text", "window": 8}])
def test_near_duplicates_in_the_eval_data_are_counted_with_an_example(start, settings, monkeypatch):
    own = texts(20)
    data, held_out = [*own[:15], f"{own[3]} too"], [f"Now, {own[3]}!", *own[15:], own[0]]
    said = start(data, held_out, **settings)
    assert "Near-duplicates of 2 training records make up 1 of 7 held-out records" in said
    assert f"held out: Now, {own[3]}!\n  trained:  {own[3]}" in said
    monkeypatch.setattr(overlap, "_compare", None)  # A second start reads the answer.
    assert start(data, held_out, **settings) == said


def test_a_held_out_share_is_checked_too(start):
    data = [f"{text} {ending}" for text in texts(20) for ending in ("a", "b")]
    assert "Near-duplicates of 1 training record make up 1 of 1 held-out" in start(data, eval_share=0.025)


def test_a_template_an_equal_prompt_and_a_run_without_held_out_records_give_no_warning(start, monkeypatch):
    data = [f"{texts(31)[30] * 3}: {text[:30]}" for text in texts(30)]
    assert "Near-duplicates" not in start(data, eval_share=0.2) + start(data, data)
    monkeypatch.setattr(overlap, "cached_value", None)
    assert "Near-duplicates" not in start(data)
