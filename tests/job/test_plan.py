"""What the checks found is remembered for the same hardware, versions and weights, and for nothing else."""

from types import SimpleNamespace

import pytest
from oracles import column
from tiny import save_tiny_model

import tunefork
from tunefork._checks import cache
from tunefork._checks.cache import FAILS_HERE, CheckCache


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """The questions whose check has really run."""
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))
    questions, verdict = [], CheckCache.verdict

    def noting(self, question, check):
        return verdict(self, question, lambda: questions.append(question) or check())

    monkeypatch.setattr(CheckCache, "verdict", noting)
    return questions


def test_a_second_run_repeats_no_check_and_trains_alike(llama, records, checked, tmp_path):
    job = {"model": llama, "data": records, "reward": "pattern:a", "max_new_tokens": 3, "steps": 1, "device": "cpu"}
    first = tunefork.grpo(**job, out=tmp_path / "first")
    assert checked
    checked.clear()
    second = tunefork.grpo(**job, out=tmp_path / "second")
    assert not checked
    assert column(second, "grad_norm") == column(first, "grad_norm")
    assert second.info["choices"]["fused_layers"] == first.info["choices"]["fused_layers"]


@pytest.mark.parametrize("change", ["weights", "precision", "adapter", "library", "damage"])
@pytest.mark.slow
def test_the_checks_run_again_after_a_change(change, sft, checked, tmp_path, monkeypatch):
    settings = {"model": save_tiny_model(tmp_path / "model"), "steps": 1}
    sft(**settings)
    checked.clear()
    if change == "weights":
        save_tiny_model(tmp_path / "model", initializer_range=0.3)
    elif change == "library":
        monkeypatch.setattr(cache, "_library_versions", lambda: {"transformers": "99"})
    elif change == "damage":
        next((tmp_path / "cache" / "plans").glob("*.json")).write_text("[1")
    sft(**settings | {"precision": {"precision": "bf16"}, "adapter": {"adapter": "dora"}}.get(change, {}))
    assert checked


def test_a_check_that_raised_is_not_remembered(checked):
    for result in (f"{FAILS_HERE}: out of memory", "it agrees", "not asked"):
        found = CheckCache("a setup").verdict("a question", lambda result=result: result)
    assert (found, len(checked)) == ("it agrees", 2)


@pytest.mark.slow
def test_a_result_for_one_stored_adapter_does_not_serve_another(sft, records, checked):
    first, second = sft(steps=1), sft(steps=2)
    tunefork.eval(first, data=records, device="cpu")
    checked.clear()
    tunefork.eval(second, data=records, device="cpu")
    assert checked


def test_all_ranks_ask_rank_zeros_question(checked):
    ranks = SimpleNamespace(broadcast_object=lambda own: '"rank 0 has 8 threads"' if isinstance(own, str) else own)
    CheckCache("a setup", ranks).verdict("rank 0 has 8 threads", lambda: 1)
    assert CheckCache("a setup", ranks).verdict("rank 1 has 2 threads", lambda: 2) == 1
