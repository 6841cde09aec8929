"""A reward run, as transformers and peft alone load it and as a reward for sampling."""

import json

import pytest
import torch
from oracles import column, sequence
from peft import AutoPeftModelForSequenceClassification
from spies import ALL_OF_A_FORWARD, HEAD
from tiny import save_tiny_model, tiny_model, uneven_pairs, uneven_records, write_jsonl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tunefork
from tunefork._data.templates.responses import ResponseParser, parse_response
from tunefork._devices import Cpu, Precision
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy

HARDWARE = {"device": "cpu", "precision": "fp32"}


@pytest.fixture
def pairs(tmp_path):
    return write_jsonl(tmp_path / "pairs.jsonl", uneven_pairs(5))


def scores_by_transformers(run, exchanges, seed=0):
    """As the manual shows it, in one padded batch."""
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(run.model_path)
    kind = AutoModelForSequenceClassification
    kind = kind if run.config["adapter"] == "none" else AutoPeftModelForSequenceClassification
    model = kind.from_pretrained(run.model_path, num_labels=1, pad_token_id=tokenizer.pad_token_id).eval()
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in exchanges]
    with torch.no_grad():
        return model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "adapter", "start"),
    [("llama", "lora", None), ("llama", "none", "lora"), ("llama", "lora", "lora"), ("gpt2", "lora", None)],
)
def test_a_reward_model_loads_under_any_seed_to_the_scores_it_was_saved_with(
    family, adapter, start, pairs, sft, tmp_path
):
    model = save_tiny_model(tmp_path / "model", family)
    # A template that ends with the stop token, which here is also the padding.
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    model = sft(model=model, adapter=start).path if start else model
    settings = {"data": pairs, "eval_data": pairs, "adapter": adapter, "lr": 1e-3, "steps": 3, **HARDWARE}
    run = tunefork.reward(model=model, out=tmp_path / "run", **settings)

    exchanges = [(pair["prompt"], pair[side]) for side in ("chosen", "rejected") for pair in uneven_pairs(5)]
    scores = scores_by_transformers(run, exchanges)
    assert scores.equal(scores_by_transformers(run, exchanges, seed=1))
    chosen, rejected = scores.chunk(2)
    assert column(run, "margin", "eval")[-1] == pytest.approx(float((chosen - rejected).mean()), abs=1e-6)
    assert column(run, "loss", "eval")[-1] < column(run, "loss", "eval")[0]
    again = tunefork.reward(model=run.path, out=tmp_path / "again", **settings)
    assert column(again, "loss", "eval")[0] == pytest.approx(column(run, "loss", "eval")[-1], rel=1e-5)


@pytest.mark.parametrize("paths", [[], list(FastPath)], ids=["plain", "fast"])
def test_the_score_is_read_at_the_last_token_though_it_is_the_padding_token(paths, ran):
    model = AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config).eval()
    expected = model.score(model.model(torch.tensor([[5, 2, 6, 7, 2]])).last_hidden_state)[0, 4, 0].item()
    policy = Policy(model, Cpu(), Precision("fp32"))
    policy.patches.use(paths)
    short, long = sequence([5, 2, 6, 7, 2], 4), sequence(range(3, 20), 16)
    found = [policy([short])[0], policy([short, long])[0], policy([long, short])[1]]
    assert [each.item() for each in found] == pytest.approx([expected] * 3, abs=1e-6)
    assert set(ran) == (ALL_OF_A_FORWARD - {HEAD} if paths else set())


@pytest.mark.slow
def test_a_reward_run_scores_completions_as_transformers_does(llama, pairs, tmp_path):
    judge = tunefork.reward(model=llama, data=pairs, out=tmp_path / "judge", lr=1e-2, steps=2, **HARDWARE)
    prompts = write_jsonl(tmp_path / "prompts.jsonl", uneven_records(2))
    sampling = {"reward": judge.path, "max_new_tokens": 5, "steps": 1, **HARDWARE}
    run = tunefork.ppo(model=llama, data=prompts, out=tmp_path / "run", **sampling)
    samples = [json.loads(line) for line in (run.path / "samples.jsonl").read_text().splitlines()]
    expected = scores_by_transformers(judge, [(each["prompt"], each["completion"]) for each in samples])
    assert [each["reward"] for each in samples] == pytest.approx(expected.tolist(), abs=1e-5)

    with pytest.raises(tunefork.RefusedError, match="is a reward model"):
        tunefork.sft(model=judge.path, data=prompts, out=tmp_path / "refused")
    with pytest.raises(tunefork.RefusedError, match="is not a reward model"):
        tunefork.ppo(model=llama, data=prompts, out=tmp_path / "refused", reward=llama)


@pytest.fixture
def judged(llama, tmp_path):
    """The settings of a short run under a random reward model, whose template cannot write the word `taboo`."""
    judge = save_tiny_model(tmp_path / "judge")
    AutoModelForSequenceClassification.from_pretrained(judge, num_labels=1).save_pretrained(judge)
    template = judge / "chat_template.jinja"
    guard = "{% for m in messages if 'taboo' in m.content %}{{ raise_exception('taboo') }}{% endfor %}"
    template.write_text(guard + template.read_text())
    sampling = {"reward": judge, "group_size": 3, "max_new_tokens": 5, "batch_size": 1, "steps": 2, **HARDWARE}
    return {"model": llama, "data": [{"prompt": "Why?"}], "out": tmp_path / "run", **sampling}


@pytest.mark.slow
def test_a_dry_run_counts_completions_and_the_reward_model(judged):
    plan, alone = (tunefork.grpo(dry_run=True, **judged | other) for other in ({}, {"reward": "pattern:a"}))
    (prompt,) = tunefork.preview(method="grpo", model=judged["model"], data=judged["data"], max_new_tokens=5)
    assert (plan["tokens"], plan["trained_tokens"]) == (2 * 3 * (len(prompt["ids"]) + 5), 2 * 3 * 5)
    size = 4 * AutoModelForSequenceClassification.from_pretrained(judged["reward"]).num_parameters()
    assert plan["memory_bytes"]["weights"] - alone["memory_bytes"]["weights"] == size


def test_a_prompt_that_the_reward_model_cannot_read_is_refused_at_the_start(judged):
    with pytest.raises(tunefork.RefusedError, match="reward model cannot read"):
        tunefork.grpo(**judged | {"data": [{"prompt": "Why?"}, {"prompt": "taboo"}]})
    assert not judged["out"].exists()


@pytest.mark.slow
def test_a_completion_that_the_reward_model_cannot_read_whole_stops_the_run(judged):
    config = judged["reward"] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 16}))
    with pytest.raises(tunefork.TuneforkError, match="reads at most 16 tokens"):
        tunefork.grpo(**judged | {"max_new_tokens": 30})


@pytest.mark.slow
def test_an_unreadable_completion_saves_the_run_and_a_changed_reward_model_must_be_named(judged, monkeypatch):
    texts = iter(["fine"] * 3 + ["taboo"] * 3)
    monkeypatch.setattr(ResponseParser, "__call__", lambda *_: parse_response(next(texts, "fine")))
    with pytest.raises(tunefork.RunFailedError, match=r"(?s)reward model cannot read.*resume"):
        tunefork.grpo(**judged)
    changed = AutoModelForSequenceClassification.from_pretrained(judged["reward"])
    changed.score.weight.data = changed.score.weight.data * 2
    changed.save_pretrained(judged["reward"])
    with pytest.raises(tunefork.RefusedError, match="give --reward again"):
        tunefork.resume(judged["out"])
    info = tunefork.resume(judged["out"], reward=judged["reward"]).info
    (earlier,) = info["earlier_stretches"]
    assert earlier["until_step"] == 1
    assert {each["setting"] for each in info["inputs"] if each not in earlier["inputs"]} == {"reward"}
