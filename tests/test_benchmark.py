import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import VOCABULARY, WINDOW, save_tiny_model, uneven_records, write_jsonl

from benchmarks import report
from benchmarks.children.model_shape import model_shape
from benchmarks.contest import TRL_BEST, TRL_DEFAULTS, TUNEFORK, Contest
from benchmarks.flops import ModelShape, keys_in_sight, useful_flops
from benchmarks.process import OUT_OF_MEMORY, Child
from benchmarks.search import TrlSettings, fastest, layouts, search
from benchmarks.trial import Trial

ROOT = Path(__file__).parent.parent


def trial(seconds=1.0, loss=2.0, trained_tokens=10, **others):
    return Trial([{"step": 1, "seconds": seconds, "loss": loss, "trained_tokens": trained_tokens}], **others)


def test_both_trainers_take_the_same_steps(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    data = write_jsonl(tmp_path / "data.jsonl", uneven_records(30))
    out = tmp_path / "results.json"
    flags = "--rows 20 --repeats 1 --device cpu --no-defaults --trl-best micro-batch=4,grouped,padding-free"
    command = [sys.executable, "-m", "benchmarks.sft", "--model", model, "--data", data, "--json", out, *flags.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    trials = json.loads(out.read_text())["trials"]
    ours, theirs = (Trial(**trials[name][0]) for name in (TUNEFORK, TRL_BEST))
    assert ours.each("step") == [1, 2, 3]
    assert theirs.each("trained_tokens") == ours.each("trained_tokens")
    assert theirs.each("loss") == pytest.approx(ours.each("loss"), rel=1e-5)
    assert f"{theirs.each('loss')[-1]:.6f}" in done.stdout


def test_the_parent_stays_free_of_torch():
    check = "import sys, benchmarks.sft; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


@pytest.mark.parametrize("other", [trial(loss=2.001), trial(loss=float("nan")), trial(trained_tokens=11)])
def test_other_work_is_caught_and_gets_no_ratio(other):
    contest = Contest({TUNEFORK: [trial()], TRL_DEFAULTS: [other.checked_against(trial(), "fp32")]})
    assert not contest.sound
    assert "1.00x" not in report.timing_table(contest, tokens=100)


def test_rounding_is_no_disagreement():
    assert not trial(loss=2.00001).checked_against(trial(), "fp32").problem
    assert not trial(loss=2.001).checked_against(trial(), "bf16").problem


def test_only_the_defaults_may_fail():
    failed = [Trial(failure=OUT_OF_MEMORY)]
    assert Contest({TUNEFORK: [trial()], TRL_DEFAULTS: failed}).sound
    assert not Contest({TUNEFORK: [trial()], TRL_BEST: failed}).sound


def test_ratios_are_those_of_the_medians():
    ours = [trial(seconds, peak_memory_bytes=10**9) for seconds in (1, 2, 6)]
    theirs = [trial(seconds, peak_memory_bytes=4 * 10**9) for seconds in (4, 5, 6)]
    table = report.timing_table(Contest({TUNEFORK: ours, TRL_BEST: theirs}), tokens=100)
    assert "2.50x (1.00-4.00)" in table
    assert "0.25x" in table


@pytest.mark.parametrize(("defaults_seconds", "warned"), [(1, True), (3, False)])
def test_a_best_that_the_defaults_beat_is_pointed_out(defaults_seconds, warned):
    contest = Contest({TUNEFORK: [trial()], TRL_BEST: [trial(2)], TRL_DEFAULTS: [trial(defaults_seconds)]})
    assert ("not its best" in report.timing_table(contest, tokens=100)) == warned


@pytest.mark.parametrize(
    ("status", "stderr", "failure"),
    [
        (-signal.SIGKILL, "", OUT_OF_MEMORY),
        (1, "Traceback\ntorch.OutOfMemoryError: CUDA out of memory.\n", OUT_OF_MEMORY),
        (1, "Traceback\nValueError: no\n", "failed with status 1: ValueError: no"),
        (0, "A warning\n", None),
    ],
)
def test_a_failure_is_named(status, stderr, failure):
    assert Child(status, "", stderr, 0, 0).failure == failure


def test_a_shared_prefix_attends_once():
    assert keys_in_sight([[7, 8, 9], [7, 8, 5, 9], [8]]) == [1, 2, 3, 3, 4, 1]


@pytest.mark.parametrize(("adapter_weights", "products"), [(10, 3 * (400 + 60) + 2 * 200), (0, 3 * 600 + 2 * 300)])
def test_flops_by_hand(adapter_weights, products):
    shape = ModelShape(100, adapter_weights, head_weights=50, attention_width=4, windows=[None, 2])
    pairs = (1 + 2 + 3) + (1 + 2 + 2)
    assert useful_flops(shape, computed_tokens=3, trained_tokens=2, keys=[1, 2, 3]) == products + 12 * 4 * pairs


@pytest.mark.parametrize(
    ("family", "feed_forward", "windows"),
    [
        ("llama", 3 * 32 * 48, [None, None]),
        ("gemma3_text", 3 * 32 * 48, [WINDOW, None]),
        ("qwen3_moe", 32 * 4 + 2 * 3 * 32 * 16, [None, None]),
    ],
)
def test_model_shape_by_hand(tmp_path, family, feed_forward, windows):
    attention = 2 * 32 * 32 + 2 * 32 * 16
    expected = ModelShape(2 * (attention + feed_forward), 0, 32 * VOCABULARY, 32, windows)
    assert model_shape(str(save_tiny_model(tmp_path, family)), adapter=None) == expected


def test_search_limits_each_candidate_to_the_best_time_so_far():
    winner, limits = TrlSettings(4, padding_free=True), []

    def run(settings, time_limit):
        limits.append(time_limit)
        return trial(3 if settings == winner else 10 + settings.micro_batch)

    tried = search(run)
    assert fastest(tried) == winner
    assert list(tried) == [*layouts(), TrlSettings(4, checkpointing=True, padding_free=True)]
    assert limits == [None, 11, 11, 11, 11, 3, 3, 3]


def test_search_passes_over_wrong_losses_and_checkpoints_what_does_not_fit():
    def run(settings, time_limit):
        if settings.padding_free:
            return trial(0.1, loss=3).checked_against(trial(), "fp32")
        if settings.micro_batch == 8 and not settings.checkpointing:
            return Trial(failure=OUT_OF_MEMORY)
        return trial(10 - settings.micro_batch)

    tried = search(run)
    assert fastest(tried) == TrlSettings(8, checkpointing=True)
    assert all(words in report.search_table(tried) for words in (OUT_OF_MEMORY, "loss 3.000000", "chosen"))


def test_search_chooses_nothing_when_all_fail():
    assert fastest(search(lambda settings, time_limit: Trial(failure="failed"))) is None


def test_settings_read_back_as_printed():
    assert all(TrlSettings.parse(str(settings)) == settings for settings in layouts())
    with pytest.raises(ValueError, match="micro-batch=1, 2, 4 or 8"):
        TrlSettings.parse("micro-batch=3")
