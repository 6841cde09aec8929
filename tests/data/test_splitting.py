"""A held-out record is never trained, and a score says what it left out."""

import json
import random

import numpy as np
import pytest
from data_helpers import chat, read_job
from oracles import column, stopping_after
from tiny import uneven_records, write_jsonl

import tunefork
from tunefork._config import DataSettings
from tunefork._data.splitting import hold_out_ranks

CPU = {"device": "cpu", "precision": "fp32"}


@pytest.fixture
def split(llama, tmp_path):
    """The rows that train and those that are held out, numbered through the sources."""

    def rows(*sources, takes=None, held_out=None, **settings):
        files = [write_jsonl(tmp_path / f"{number}.jsonl", each) for number, each in enumerate(sources)]
        settings |= {"eval_data": write_jsonl(tmp_path / "held.jsonl", held_out)} if held_out else {}
        job = read_job(DataSettings(model=llama, data=files, **settings), takes)
        assert job.data.counts.rows == sum(map(len, sources))
        return [{each.row for each in data} for data in (job.data, job.eval_data)]

    return rows


def respelled(text, chance):
    return chance.choice([str.upper, str.lower, str])(text).replace(" ", chance.choice([" ", "  ", "\n"]))


@pytest.mark.parametrize("takes", ["pairs", "whole_pairs", "labels", "prompts"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled(every=3)
def test_records_with_one_prompt_stay_on_one_side_in_any_spelling_and_source(split, takes, seed):
    chance = random.Random(seed)
    prompts = [number for number in range(16) for _ in range(4)]
    chance.shuffle(prompts)
    pairs = [
        {"prompt": respelled(f"Why is {n} so?", chance), "chosen": f"A{i}", "rejected": "B"}
        for i, n in enumerate(prompts)
    ]
    trained, held = split(pairs[:48], pairs[48:], takes=takes, eval_share=0.25, seed=seed)
    assert trained | held == set(range(64))
    assert {prompts[row] for row in trained}.isdisjoint(prompts[row] for row in held)
    assert 12 <= len(held) <= 32


def test_distinct_records_are_held_out_by_the_seeds_permutation(split):
    assert split(uneven_records(20), eval_share=0.25, seed=7)[1] == set(
        np.random.RandomState([7, 0, 1]).permutation(20)[:5]
    )


def test_conversations_that_open_alike_stay_together(split):
    records = [{"messages": chat(f"Tree {row // 2}", "Yes", f"Branch {row}", "No")} for row in range(20)]
    trained, held = split(records, eval_share=0.2)
    assert (len(held), {row // 2 for row in trained} & {row // 2 for row in held}) == (4, set())


@pytest.mark.parametrize("shots", [[], ["An example", "Its answer"]])
def test_where_nearly_all_share_one_prompt_the_whole_record_decides(split, shots):
    records = [{"messages": chat(*shots, "Write a poem.", f"Poem {row // 2}")} for row in range(20)]
    trained, held = split(records, eval_share=0.2)
    assert (len(held), {row // 2 for row in trained} & {row // 2 for row in held}) == (4, set())
    assert split(records, held_out=records[:1])[0] == set(range(2, 20))


def test_a_prompt_that_names_a_whole_task_does_not_decide(split):
    records = [
        {"prompt": f"Write a {kind}.", "completion": f"Text {n}"} for kind in ("poem", "story") for n in range(60)
    ]
    assert len(split(records, eval_share=0.05)[1]) == 6
    assert len(split(records, held_out=[records[0] | {"completion": "New"}])[0]) == 120


@pytest.mark.parametrize(("text", "held"), [("Be terse. ", 10), ("A term of the contract. " * 10, 2)])
def test_a_system_message_tells_prompts_apart_if_it_is_a_document(split, text, held):
    records = [{"system": f"{text}{row}", "prompt": f"Question {row % 2}", "completion": "A"} for row in range(20)]
    assert len(split(records, eval_share=0.1)[1]) == held


@pytest.mark.slow
def test_a_later_stage_is_evaluated_on_what_no_stage_trained(sft, capsys):
    records = uneven_records(8)
    later = {"model": sft(data=records[:6], steps=1).path, "steps": 1}
    drawn = sft(**later, data=records, eval_share=0.5)
    named = sft(**later, data=records[:1], eval_data=records[1:], eval_metric="exact", eval_max_new_tokens=1)
    expected = tunefork.eval(later["model"], data=records[6:], **CPU)["model"]["loss"]
    assert [column(run, "loss", "eval")[0] for run in (drawn, named)] == pytest.approx([expected] * 2, rel=1e-5)
    assert "5 held-out records that an earlier stage trained on will not be" in capsys.readouterr().err
    assert not sft(**later, data=records[:6], eval_share=0.5).info["is_held_out"]
    assert "training-data loss: " in capsys.readouterr().err


def test_a_held_out_exchange_is_not_trained_as_the_opening_of_a_longer_conversation(split):
    records = [{"messages": chat(f"Q{row}", "A", "Thanks", "Welcome")} for row in range(6)]
    assert split(records, held_out=[{"messages": chat("Q2", "A")}])[0] == {0, 1, 3, 4, 5}


def test_copies_of_one_record_cannot_be_split(split):
    with pytest.raises(tunefork.RefusedError, match="a single record or its copies"):
        split(uneven_records(1) * 5, eval_share=0.5)


def test_training_records_with_a_held_out_prompt_are_left_out_and_counted(split, capsys):
    records = uneven_records(10)
    held_out = [records[2] | {"prompt": records[2]["prompt"].upper(), "completion": "Other"}, *records[8:]]
    assert split(records[:8], records[8:], held_out=held_out, weights="1,2")[0] == {0, 1, 3, 4, 5, 6, 7}
    assert "3 training records with the prompt of a held-out one will not be trained" in capsys.readouterr().err


def test_a_run_that_is_evaluated_on_all_its_data_says_so(sft, records, capsys):
    run = sft(eval_data=records, steps=1)
    assert (run.info["data"]["kept"], run.info["is_held_out"]) == (13, False)
    assert "nothing is held out" in capsys.readouterr().err


@pytest.mark.slow
def test_eval_reports_records_that_any_stage_trained_on_separately(sft, tmp_path):
    records = uneven_records(8)
    run = sft(model=sft(data=records[:2], steps=1).path, data=records[2:5], steps=2, save_every=1)
    for options in ({}, {"checkpoint": 1}):
        mixed, new, old = (tunefork.eval(run, data=d, **options, **CPU) for d in (records, records[5:], records[:5]))
        assert [each["data"]["trained_on"] for each in (mixed, new, old)] == [5, 0, 5]
        for side in ("model", "base"):
            found = mixed[side]["loss"], mixed[side]["trained_on"]["loss"]
            assert found == pytest.approx((new[side]["loss"], old[side]["loss"]), rel=1e-5)


@pytest.mark.slow
def test_a_stopped_run_of_format_1_keeps_its_held_out_records(sft, tmp_path, monkeypatch):
    records = [each | {"completion": f"Reply {n}"} for each in uneven_records(5) for n in range(4)]
    data, out = write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "run"
    drawn = [sorted(np.random.RandomState([0, 0, 1]).permutation(20)[:5])]
    with monkeypatch.context() as patch:  # As that release split it.
        patch.setattr("tunefork._job.tokenised.hold_out", lambda data, *_: hold_out_ranks(data, drawn))
        unbroken = sft(data=data, eval_share=0.25, steps=2)
        with stopping_after(1):
            sft(data=data, eval_share=0.25, steps=2, out=out)
    info = tunefork.Run(out).info
    del info["model"]
    (out / "run.json").write_text(json.dumps(info | {"format": 1, "adapter": {"legacy_layers": False}}))
    run = tunefork.resume(out)
    assert column(run, "loss", "eval") == column(unbroken, "loss", "eval")
    assert tunefork.resume(run, epochs=2).info["eval_data"] == unbroken.info["eval_data"]
