import io
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import warm
from tiny import FAMILIES, VOCABULARY, WINDOW, save_tiny_model, uneven_records, write_jsonl
from transformers import AutoConfig, AutoModelForCausalLM
from vision import save_seeing

import tunefork._cli
from benchmarks import calls, device_report, report
from benchmarks.__main__ import main
from benchmarks.children.model_shape import model_shape
from benchmarks.children.trl_metrics import StepLog, TimeIsUp
from benchmarks.contest import TRL_BEST, TRL_DEFAULTS, TUNEFORK, Contest, search_trl
from benchmarks.flops import ModelShape, keys_in_sight, useful_flops
from benchmarks.methods import METHODS
from benchmarks.process import OUT_OF_MEMORY, Child, run_module
from benchmarks.reward import place_in_group
from benchmarks.search import SLOWER, UNFINISHED, fastest, read_tried, search, write_tried
from benchmarks.shapes import SHAPES, rough_weights
from benchmarks.trial import Trial, loss_disagreement, rollout_disagreement
from benchmarks.trl_settings import TrlSettings
from benchmarks.workload import Workload

ROOT = Path(__file__).parents[2]


def trial(seconds=1.0, loss=2.0, trained_tokens=10, prompt_tokens=5, **others):
    counts = {"trained_tokens": trained_tokens, "tokens": prompt_tokens + trained_tokens}
    return Trial([{"step": 1, "seconds": seconds, "loss": loss, **counts}], **others)


def checked(other, precision="fp32"):
    return replace(other, disagreement=loss_disagreement(other, trial(), precision, slack=0))


@pytest.fixture
def benchmark_here(tmp_path, monkeypatch):
    """Runs the command with its children in this process, which spares their imports, and gives its JSON."""

    def run_here(module, *arguments, **_):
        words, started_at = list(map(str, arguments)), time.time()
        monkeypatch.setattr(sys, "argv", [module, *words])
        with redirect_stdout(io.StringIO()) as stdout:
            if module == "tunefork":
                assert not tunefork._cli.main(words)
            else:
                monkeypatch.delitem(sys.modules, module, raising=False)
                runpy.run_module(module, run_name="__main__")
        return Child(0, stdout.getvalue(), "", time.time() - started_at, 10**9, started_at)

    def run(flags, records=None):
        out = tmp_path / "results.json"
        words = [*flags.split(), "--device", "cpu", "--repeats", "1", "--json", out]
        if records:
            words += ["--model", save_tiny_model(tmp_path / "model")]
            words += ["--data", write_jsonl(tmp_path / "data.jsonl", records)]
        main(list(map(str, words)))
        return json.loads(out.read_text())

    for module in ("workload", "contest"):
        monkeypatch.setattr(f"benchmarks.{module}.run_module", run_here)
    return run


def first_round(results):
    return [Trial(**trials[0]) for trials in results["trials"].values()]


def pairs(count):
    return [
        {"prompt": record["prompt"], "chosen": record["completion"], "rejected": "No" + " colour" * (row % 4)}
        for row, record in enumerate(uneven_records(count))
    ]


@pytest.mark.parametrize(
    ("flags", "records"),
    [
        ("sft --rows 20 --trl-best micro-batch=4,grouped,padding-free", uneven_records(30)),
        ("dpo --trl-best micro-batch=2,grouped,precompute", pairs(30)),
    ],
    ids=["sft", "dpo"],
)
@pytest.mark.sampled(every=2)
def test_both_trainers_take_the_same_steps(benchmark_here, capsys, flags, records):
    ours, best, defaults = first_round(benchmark_here(flags, records))
    assert ours.each("step") == [1, 2, 3]
    for theirs in (best, defaults):
        assert theirs.each("trained_tokens") == ours.each("trained_tokens")
        assert theirs.each("loss") == pytest.approx(ours.each("loss"), rel=1e-5)
        assert theirs.each("grad_norm") == pytest.approx(ours.each("grad_norm"), rel=1e-4)
    assert all(0 < run.start_seconds < run.process_seconds - run.seconds for run in (ours, best))
    assert f"{best.each('loss')[-1]:.6f}" in capsys.readouterr().out


@pytest.mark.parametrize("settings", ["micro-batch=4,grouped", "micro-batch=1,chunked-loss"])
def test_both_trainers_distil_with_the_same_loss(benchmark_here, tmp_path_factory, settings):
    teacher = save_tiny_model(tmp_path_factory.mktemp("teacher"), "qwen2")
    flags = f"distill --rows 16 --teacher {teacher} --no-defaults --trl-best {settings}"
    ours, theirs = first_round(benchmark_here(flags, uneven_records(16)))
    assert theirs.each("loss") + theirs.each("grad_norm") == pytest.approx(
        ours.each("loss") + ours.each("grad_norm"), rel=1e-4
    )


@pytest.mark.parametrize("flags", ["sft --questions 4", "dpo --questions 1"])
@pytest.mark.sampled(every=2)
def test_both_trainers_see_the_same_images(benchmark_here, tmp_path_factory, flags):
    model = save_seeing(tmp_path_factory.mktemp("seeing"), "idefics3")
    flags += f" --model {model} --image-size 28 --rows 16 --no-defaults --trl-best micro-batch=4"
    ours, theirs = first_round(benchmark_here(flags))
    assert theirs.each("loss") + theirs.each("grad_norm") == pytest.approx(
        ours.each("loss") + ours.each("grad_norm"), rel=1e-4
    )


def test_both_trainers_learn_from_as_many_completions(benchmark_here):
    prompts = [{"prompt": record["prompt"]} for record in uneven_records(8)]
    flags = "grpo --no-defaults --trl-best micro-batch=8,generation-batch=16"
    ours, theirs = first_round(benchmark_here(flags, prompts))
    assert ours.each("step") == theirs.each("step") == [1, 2]
    assert all(0.7 * 2 * 4 * 8 * 64 < run.trained_tokens <= 2 * 4 * 8 * 64 for run in (ours, theirs))
    assert theirs.each("grad_norm") == pytest.approx(ours.each("grad_norm"), rel=0.5)


@pytest.mark.exhaustive
def test_the_search_runs_on_a_random_model_and_generated_records(benchmark_here, monkeypatch):
    monkeypatch.setitem(SHAPES, "tiny", {"model_type": "llama", **FAMILIES["llama"], "vocab_size": 400})
    results = benchmark_here("dpo --model random:tiny --length 40 --rows 16 --adapter none --search-only")
    assert results["tokens"] == 16 * 2 * 40
    assert "trials" not in results
    tried = {settings: Trial(**each) for settings, each in results["search"].items()}
    assert {each.problem for each in tried.values()} <= {None, SLOWER}
    assert any("precompute" in settings for settings in tried)
    assert tried[results["best"]].each("step") == [1]


@pytest.mark.parametrize(
    ("name", "millions"),
    [("smollm2-135m", 135), ("qwen3-0.6b", 596), ("llama3.2-1b", 1236), ("llama3.2-3b", 3213), ("llama3.1-8b", 8030)],
)
def test_a_random_model_has_the_real_one_s_size(name, millions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]))
    assert round(model.num_parameters() / 1e6) == millions
    assert rough_weights(name) == pytest.approx(model.num_parameters(), rel=0.01)


@pytest.mark.parametrize(
    ("kind", "gigabytes", "flops", "precision", "shapes"),
    [
        ("cuda", 80, 6e14, "bf16", ["qwen3-0.6b", "llama3.1-8b"]),
        ("cuda", 16, 1e14, "bf16", ["qwen3-0.6b", "llama3.2-3b"]),
        ("xpu", 2, 1e13, "bf16", ["smollm2-135m"]),
        ("mps", 64, 1.4e12, "bf16", ["smollm2-135m"]),
        ("cpu", 64, 1.4e12, "bf16", ["llama-4m"]),
        ("cpu", 64, 3e12, "fp32", ["smollm2-135m"]),
        ("cpu", 64, 1e11, "fp32", ["llama-4m"]),
    ],
)
def test_the_device_report_takes_smaller_models_where_it_must(kind, gigabytes, flops, precision, shapes, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=128e9))
    device = {"type": kind, "memory_bytes": gigabytes * 10**9}
    assert device_report.shapes_for(device, flops, precision, 512) == shapes


def test_the_device_report_takes_only_methods_that_need_no_teacher_or_tool(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.process.deadline", None)
    monkeypatch.setattr(device_report, "_sections", lambda args, *_: args.methods)
    device_report.main(["--out", str(tmp_path / "report.md")])
    assert (tmp_path / "report.md").read_text().split()[3:] == ["sft", "dpo", "grpo"]


def test_calls_are_counted_only_for_methods_that_need_no_teacher_or_tool(monkeypatch, capsys):
    monkeypatch.setattr(calls, "os", SimpleNamespace(environ={}))
    monkeypatch.setitem(sys.modules, "benchmarks.children.counting", SimpleNamespace(count_step=lambda *_: None))
    monkeypatch.setattr(report, "calls_table", " ".join)
    calls.main([])
    assert capsys.readouterr().out.splitlines()[0] == "sft dpo grpo"


def test_the_device_report_keeps_to_its_minutes_and_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.process.deadline", None)
    with pytest.raises(SystemExit, match="The report ends here"):
        device_report.main(["--minutes", "0.17", "--out", str(tmp_path / "report.md")])
    assert "The report ends here" in (tmp_path / "report.md").read_text()


@pytest.mark.exhaustive
def test_an_accelerators_sft_step_makes_few_calls_and_a_rollout_few_waits(tmp_path):
    script = (
        "import sys, pathlib; sys.path.insert(0, '');"
        "from benchmarks.children.counting import count_tunefork, workload_of;"
        "print(*count_tunefork(workload_of(sys.argv[1], pathlib.Path(sys.argv[2]), 'sim'))[1])"
    )

    def calls_and_waits(method):
        (tmp_path / method).mkdir()
        command, environment = (
            [warm.python(), "-c", script, method, tmp_path / method],
            os.environ | {"TORCH_SIM": "sim"},
        )
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True)
        return [int(each) for each in done.stdout.split()]

    assert calls_and_waits("sft")[0] <= 3000
    assert calls_and_waits("grpo")[1] <= 12


def test_a_child_gives_its_output_and_its_memory():
    child = run_module("platform").checked("platform")
    assert child.stdout.strip()
    assert child.peak_resident_bytes > 10**6


def test_no_completion_has_an_advantage_of_zero():
    for group in torch.tensor(place_in_group(completions=[""] * 32, prompts=[])).view(4, 8):
        assert (group != group.mean()).all()


def test_rollouts_need_the_same_prompts_and_about_as_many_tokens():
    ours = trial(trained_tokens=100)
    assert not rollout_disagreement(trial(loss=7, trained_tokens=90), ours)
    assert "80 completion tokens" in rollout_disagreement(trial(trained_tokens=80), ours)
    assert "prompt tokens" in rollout_disagreement(trial(trained_tokens=100, prompt_tokens=6), ours)


def test_rollouts_are_compared_by_the_token():
    rounds = Contest({TUNEFORK: [trial(1, trained_tokens=90)], TRL_BEST: [trial(2, trained_tokens=100)]})
    assert "1.80x" in report.timing_table(rounds, tokens=None)


def test_the_parent_stays_free_of_torch():
    check = "import sys, benchmarks.__main__; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


@pytest.mark.parametrize("other", [trial(loss=2.001), trial(loss=float("nan")), trial(trained_tokens=11)])
def test_other_work_is_caught_and_gets_no_ratio(other):
    contest = Contest({TUNEFORK: [trial()], TRL_DEFAULTS: [checked(other)]})
    assert not contest.sound
    assert "1.00x" not in report.timing_table(contest, tokens=100)


def test_rounding_is_no_disagreement():
    assert not checked(trial(loss=2.00001)).problem
    assert not checked(trial(loss=2.001), "bf16").problem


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


def test_whole_commands_have_a_ratio_of_their_own():
    rounds = {TUNEFORK: [replace(trial(), process_seconds=4)], TRL_BEST: [replace(trial(), process_seconds=7)]}
    assert "1.75x" in report.timing_table(Contest(rounds), tokens=100)


def test_each_step_has_its_own_seconds():
    ours = [Trial([{"seconds": first}, {"seconds": 2}]) for first in (7, 9, 14)]
    table = report.step_table(Contest({TUNEFORK: ours, TRL_DEFAULTS: [Trial(failure=OUT_OF_MEMORY)]}))
    assert table.splitlines()[2:] == ["| 1    | 9.00 (7.00-14.00) |", "| 2    | 2.00 (2.00-2.00)  |"]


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
    assert Child(status, "", stderr, 0, 0, 0).failure == failure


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


def test_search_climbs_while_it_gains_and_limits_each_candidate_to_the_best_time():
    seconds = {"micro-batch=1": 10, "micro-batch=2,grouped": 8, "micro-batch=4,grouped": 9}
    seconds |= {"micro-batch=2,padding-free": 12}
    limits = []

    def run(settings, time_limit):
        limits.append(time_limit)
        return trial(seconds[str(settings)])

    tried = search(METHODS["sft"], run)
    assert list(map(str, tried)) == list(seconds)
    assert fastest(tried) == TrlSettings(2, grouped=True)
    assert limits == [None, 10, 8, 8]


def test_search_passes_over_wrong_losses_and_checkpoints_what_does_not_fit():
    def run(settings, time_limit):
        if settings.padding_free:
            return checked(trial(0.1, loss=3))
        if settings.micro_batch == 8 and not settings.checkpointing:
            return Trial(failure=OUT_OF_MEMORY)
        return trial(10 - settings.micro_batch)

    tried = search(METHODS["sft"], run)
    assert fastest(tried) == TrlSettings(8, checkpointing=True, grouped=True)
    assert all(words in report.search_table(tried) for words in (OUT_OF_MEMORY, "loss 3.000000", "chosen"))


def test_search_chooses_nothing_when_all_fail():
    assert fastest(search(METHODS["grpo"], lambda settings, time_limit: Trial(failure="failed"))) is None


def test_search_goes_on_after_a_candidate_ends_its_process(tmp_path, monkeypatch):
    def child(module, work, reference, path, **_):
        tried = read_tried(path)
        write_tried(path, tried | ({TrlSettings(2): trial()} if tried else {TrlSettings(1): UNFINISHED}))
        return Child(0 if tried else -signal.SIGKILL, "", "", 0, 0, 0)

    monkeypatch.setattr("benchmarks.contest.run_module", child)
    monkeypatch.setattr(Workload, "run_tunefork", lambda work: trial())
    tried = search_trl(Workload(tmp_path, "sft", "model", [], "lora", "fp32", "cpu", 1))
    assert tried == {TrlSettings(1): Trial(failure=OUT_OF_MEMORY), TrlSettings(2): trial()}


def test_work_before_training_is_stopped_at_the_limit(tmp_path):
    with pytest.raises(TimeIsUp), StepLog(tmp_path / "log", time_limit=0.05).before_training():
        time.sleep(30)


@pytest.mark.parametrize("name", METHODS)
def test_settings_read_back_as_printed(name):
    tried = search(METHODS[name], lambda settings, time_limit: trial((time_limit or 100) - 1))
    assert all(METHODS[name].trl_settings(str(settings)) == settings for settings in tried)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("sft --trl-best micro-batch=3", "micro-batch=1 micro-batch=2"),
        ("dpo --trl-best micro-batch=2,padding-free", "precompute"),
        ("grpo --trl-best micro-batch=16,generation-batch=8", "cannot combine"),
        ("grpo --rows 6", "multiple of 4"),
        ("sft --model random:other", "random:smollm2-135m"),
        ("sft --data file.jsonl --length 512", "not allowed with"),
    ],
)
def test_a_bad_request_is_refused(capsys, flags, cause):
    with pytest.raises(SystemExit):
        main(flags.split())
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("device", "tunes", "is_tuned"), [("cpu", True, True), ("cpu", False, False), ("cuda", True, False)]
)
def test_trl_gets_the_allocator_settings_that_tunefork_gives_itself(device, tunes, is_tuned, tmp_path, monkeypatch):
    def print_environment(module, *_, **options):
        (tmp_path / "shown.py").write_text("import os, sys; sys.exit(os.environ.get('MALLOC_MMAP_MAX_', 'unset'))")
        return run_module("shown", **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MALLOC_MMAP_MAX_", raising=False)
    monkeypatch.setattr("benchmarks.workload.run_module", print_environment)
    work = Workload(tmp_path, "sft", "model", [], "lora", "fp32", device, 1, device, tunes_trl_allocator=tunes)
    assert work.run_trl(None).failure.endswith(": 0" if is_tuned else ": unset")


@pytest.mark.parametrize(
    ("precision", "near", "far"), [("fp32", 0.6803, 0.681), ("fp16", 0.685, 0.69), ("bf16", 0.7, 0.75)]
)
def test_dpo_losses_may_differ_by_the_rounding_of_their_precision(precision, near, far, tmp_path):
    work = Workload(tmp_path, "dpo", "model", [], "lora", precision, "cpu", 1)
    assert not work.checked(trial(loss=near), trial(loss=0.68)).disagreement
    assert work.checked(trial(loss=far), trial(loss=0.68)).disagreement
