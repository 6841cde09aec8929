"""Replies get room for what the run and the data show, and every prompt is scored."""

import json

import pytest
from tiny import save_tiny_model, uneven_records

import tunefork
from tunefork._generation.rollout_generator import RolloutGenerator

CPU = {"device": "cpu", "precision": "fp32"}
ASKED = [{"prompt": "Why?", "completion": "So."}]
LONG = [{"prompt": "Tell all.", "completion": "7" * 319}]


@pytest.fixture
def limits(monkeypatch):
    """The limit of each sampler that is built. Each then draws two tokens, to be quick."""
    seen, build = [], RolloutGenerator.__init__

    def noting(self, *arguments):
        build(self, *arguments)
        seen.append(self.sampler._max_new_tokens)

    monkeypatch.setattr(RolloutGenerator, "__init__", noting)
    monkeypatch.setattr(RolloutGenerator, "_room_after", lambda *_: 2)
    return seen


def uses(model, data, folder):
    tunefork.eval(model, data=data, metric="exact", **CPU)
    tunefork.predict(model, data=data, out=folder / "out.jsonl", overwrite=True, **CPU)


@pytest.mark.slow
def test_the_default_limit_follows_the_runs_replies_and_the_datas(sft, llama, limits, tmp_path):
    run = sft(data=LONG, eval_data=ASKED, eval_metric="exact", steps=1)
    uses(run, ASKED, tmp_path)
    tunefork.chat(run, "Why?", **CPU)
    assert set(limits) == {400}  # 319 digits and a stop token, and a quarter more.
    limits.clear()
    uses(llama, LONG, tmp_path)
    uses(llama, ASKED, tmp_path)
    assert limits == [398, 398, 256, 256]


@pytest.mark.slow
def test_the_default_limit_follows_what_a_run_sampled(llama, limits, tmp_path):
    run = tunefork.grpo(model=llama, data=ASKED, reward="exact", max_new_tokens=400, out=tmp_path / "run", **CPU)
    limits.clear()
    uses(run, ASKED, tmp_path)
    assert set(limits) == {500}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.slow
@pytest.mark.sampled(every=2)
def test_every_prompt_that_fits_the_context_is_scored_and_a_cut_reply_says_so(sft, family, tmp_path):
    base = save_tiny_model(tmp_path / "base", family, max_position_embeddings=64)
    data = [{"prompt": "7" * length, "completion": "Yes"} for length in (1, 20, 38)]
    run = sft(model=base, data=uneven_records(2), eval_data=data, eval_metric="pattern:.", max_length=50, steps=1)
    result = tunefork.eval(run, data=data, metric="pattern:.", **CPU)
    assert (result["data"]["kept"], result["data"]["dropped"]) == (3, 0)
    written = tunefork.predict(run, data=data, out=tmp_path / "out.jsonl", **CPU)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert written["cut_off"] == sum("cut_off" in line for line in lines) == 3 * result["model"]["cut_off"] > 0
    assert run.metrics[-1]["metric_cut_off"] == result["model"]["cut_off"]
