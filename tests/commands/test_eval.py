"""`tunefork eval`, against transformers' forward and the run's own evaluation."""

import hashlib
import json
import math
import shutil
import weakref

import pytest
import torch
from inference_oracles import CPU, PAIRS, RECORDS, TOKENIZER, asking, generated, loaded, user
from oracles import column, eager_logprobs
from tiny import write_jsonl
from transformers import AutoModelForSequenceClassification

import tunefork
from tunefork._cli import main
from tunefork._job import building
from tunefork._models.policy import Policy

LABELLED = [{**record, "label": row % 3 > 0} for row, record in enumerate(RECORDS)]


@torch.no_grad()
def logprobs(model, record, side="completion"):
    prompt = asking(user(record["prompt"]))
    ids = [*prompt, *TOKENIZER.encode(record[side]), 2]
    return eager_logprobs(model, ids, [place >= len(prompt) for place in range(len(ids))])


def loss_of(model, records, side="completion"):
    return -float(torch.cat([logprobs(model, record, side) for record in records]).mean())


def both_losses(result):
    return pytest.approx([result["base"]["loss"], result["model"]["loss"]], rel=1e-5)


@pytest.mark.slow
def test_loss_and_perplexity_are_transformers_and_the_runs_own(llama, tuned, device):
    result = tunefork.eval(tuned, data=RECORDS, device=str(device), precision="fp32")
    for side, model in (("base", loaded(llama)), ("model", loaded(llama, tuned))):
        assert result[side]["loss"] == pytest.approx(loss_of(model, RECORDS), rel=1e-5)
        assert result[side]["perplexity"] == pytest.approx(math.exp(loss_of(model, RECORDS)), rel=1e-4)
    assert column(tuned, "loss", "eval") == both_losses(result)


def test_the_data_is_hashed_once_for_both_models_and_the_page(tuned, tmp_path, monkeypatch):
    data, hashed, digest = write_jsonl(tmp_path / "data.jsonl", RECORDS), [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: hashed.append(file.name) or digest(file, kind))
    tunefork.eval(tuned, data=data, report=tmp_path / "eval.html", **CPU)
    assert hashed.count(str(data)) == 1


def test_the_table_has_a_base_column_only_for_what_has_a_base(llama, tuned, command, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", RECORDS)
    before, after = (f"{loss:.4f}" for loss in column(tuned, "loss", "eval"))
    assert ["loss", before, after] in map(str.split, command("eval", tuned.model_path, "--data", data)[1].split("\n"))
    status, out, _ = command("eval", "--data", data, llama, "--json", "--plain")
    assert (status, json.loads(out)["base"], f"{json.loads(out)['model']['loss']:.4f}") == (0, None, before)


@pytest.mark.slow
def test_the_base_may_be_an_earlier_run_or_changed_or_gone(train, tuned, tmp_path, capsys):
    earlier = shutil.copytree(tuned.path, tmp_path / "earlier")
    later = train("dpo", PAIRS, model=earlier, adapter="none", max_length=20)
    assert column(later, "loss", "eval") == both_losses(tunefork.eval(later, data=PAIRS, **CPU))
    assert "has changed" not in capsys.readouterr().err
    with (earlier / "model" / "adapter_config.json").open("a") as file:
        file.write("\n")
    assert tunefork.eval(later, data=PAIRS, **CPU)["base"] is None
    assert "has changed" in capsys.readouterr().err
    shutil.rmtree(earlier)
    result = tunefork.eval(later, data=PAIRS, **CPU)
    assert result["base"] is None
    assert result["model"].keys() - {"name", "intervals"} == {
        "accuracy",
        "accuracy_per_token",
        "chosen_loss",
        "rejected_loss",
    }
    assert "Going on without the base" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"adapter": "cpt", "shots": 2}, {"quantize": "nf4"}], ids=["cpt", "nf4"])
def test_other_adapters_are_used_as_they_were_trained(train, settings):
    run = train("sft", RECORDS, plain=True, **settings)
    result = tunefork.eval(run, data=RECORDS, plain=True, **CPU)
    assert column(run, "loss", "eval")[-1] == pytest.approx(result["model"]["loss"], rel=1e-5)
    if "quantize" in settings:
        assert column(run, "loss", "eval") == both_losses(result)


@pytest.mark.slow
def test_preference_accuracy_by_likelihood_and_by_implicit_reward(llama, train):
    run = train("dpo", PAIRS, beta=0.3, loss="hinge")
    pairs = PAIRS + [{**pair, "chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in PAIRS[:2]]
    result, leads = tunefork.eval(run, data=pairs, **CPU), {}
    for side, model in (("base", loaded(llama)), ("model", loaded(llama, run))):
        read = [(logprobs(model, pair, "chosen"), logprobs(model, pair, "rejected")) for pair in pairs]
        leads[side] = torch.stack([chosen.sum() - rejected.sum() for chosen, rejected in read])
        assert result[side]["accuracy"] == pytest.approx(int((leads[side] > 0).sum()) / 9)
        assert result[side]["accuracy_per_token"] == pytest.approx(sum(bool(a.mean() > b.mean()) for a, b in read) / 9)
        assert result[side]["rejected_loss"] == pytest.approx(loss_of(model, pairs, "rejected"), rel=1e-5)
    margins = 0.3 * (leads["model"] - leads["base"])
    assert result["model"]["implicit_accuracy"] == pytest.approx(int((margins > 0).sum()) / 9)
    assert result["model"]["loss"] == pytest.approx(float((1 - margins).relu().mean()), rel=1e-4)


@pytest.mark.slow
def test_labelled_replies(llama, train):
    run = train("kto", LABELLED)
    result, base, model = tunefork.eval(run, data=LABELLED, **CPU), loaded(llama), loaded(llama, run)
    good = [record for record in LABELLED if record["label"]]
    right = [bool(logprobs(model, each).sum() > logprobs(base, each).sum()) == each["label"] for each in LABELLED]
    assert result["model"]["chosen_loss"] == pytest.approx(loss_of(model, good), rel=1e-5)
    assert result["model"]["implicit_accuracy"] == pytest.approx(sum(right) / 7)
    assert column(run, "loss", "eval") == both_losses(result)


@torch.no_grad()
def scores_of(model, pair):
    conversations = ([user(pair["prompt"]), {"role": "assistant", "content": pair[side]}] for side in list(pair)[1:])
    ids = (TOKENIZER.apply_chat_template(each, return_tensors="pt")["input_ids"] for each in conversations)
    return [float(model(input_ids=each).logits) for each in ids]


def test_a_reward_model_is_judged_by_its_scores_and_does_not_chat(train):
    run = train("reward", PAIRS, adapter="none", centering=0.1)
    model = AutoModelForSequenceClassification.from_pretrained(run.model_path)
    scores = [scores_of(model, pair) for pair in PAIRS]
    result = tunefork.eval(run, data=PAIRS, **CPU)
    assert result["base"] is None
    assert result["model"]["accuracy"] == pytest.approx(sum(a > b for a, b in scores) / 7)
    assert result["model"]["margin"] == pytest.approx(sum(a - b for a, b in scores) / 7, rel=1e-4)
    assert result["model"]["loss"] == pytest.approx(column(run, "loss", "eval")[-1], rel=1e-5)
    with pytest.raises(tunefork.RefusedError, match="evaluated on pairs"):
        tunefork.eval(run, data=RECORDS, **CPU)
    with pytest.raises(tunefork.RefusedError, match="writes no text"):
        tunefork.chat(run, "Hello", **CPU)


@pytest.mark.slow
def test_the_reward_is_that_of_generates_answers(llama, tuned):
    def code_points(completions, **_):
        return [sum(map(ord, text)) for text in completions]

    result = tunefork.eval(tuned, data=RECORDS[:3], metric=code_points, max_new_tokens=5, **CPU)
    for side, model in (("base", loaded(llama)), ("model", loaded(llama, tuned))):
        answers = [generated(model, asking(user(record["prompt"])), 5) for record in RECORDS[:3]]
        assert result[side]["reward"] == pytest.approx(sum(code_points(answers)) / 3)


@pytest.mark.slow
def test_sampled_rewards_are_the_runs_own(train):
    sampling = {"max_new_tokens": 6, "temperature": 1, "group_size": 3, "seed": 5}
    run = train("grpo", RECORDS[:3], steps=1, reward="pattern:e", **sampling)
    result = tunefork.eval(run, data=RECORDS[:3], metric="pattern:e", **sampling, **CPU)
    assert [result[side]["reward"] for side in ("base", "model")] == pytest.approx(column(run, "reward", "eval"))
    assert 0 < result["base"]["reward"] < 1


def test_an_export_evaluates_as_its_run_did(tuned, tmp_path, capsys):
    assert main(["export", str(tuned.path), "--out", str(tmp_path / "merged"), "--device", "cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)
    result = tunefork.eval(tmp_path / "merged", data=RECORDS, **CPU)
    assert result["model"]["loss"] == pytest.approx(column(tuned, "loss", "eval")[-1], rel=1e-4)


def test_one_model_is_held_at_a_time_and_a_micro_batch_shrinks_to_fit(tuned, monkeypatch, capsys):
    load, forward, weights = building.load_frozen_model, Policy.forward, []

    def watched(*arguments):
        assert not any(each() is not None for each in weights)
        model = load(*arguments)
        weights.append(weakref.ref(model.get_input_embeddings()))
        return model

    def cramped(policy, sequences, *rest):
        if len(sequences) > 3:
            raise MemoryError
        return forward(policy, sequences, *rest)

    monkeypatch.setattr(building, "load_frozen_model", watched)
    monkeypatch.setattr(Policy, "forward", cramped)
    assert column(tuned, "loss", "eval") == both_losses(tunefork.eval(tuned, data=RECORDS, **CPU))
    assert (len(weights), "ran out of memory" in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data": [{"prompt": "Why?"}]}, "Add --metric"),
        ({"data": [RECORDS, PAIRS]}, "one kind at a time"),
        ({"data": RECORDS, "temperature": 1}, "need a --metric"),
        ({"data": RECORDS, "metric": "exact", "group_size": 2}, "add a --temperature"),
        ({"data": [{"prompt": "Why?", "completion": None}, *RECORDS]}, "--skip-bad-rows"),
    ],
)
def test_eval_refuses(llama, settings, cause):
    with pytest.raises(tunefork.RefusedError, match=cause):
        tunefork.eval(llama, **settings)
