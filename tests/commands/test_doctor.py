import json
import os
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import warm
from tiny import tiny_model
from transformers import AutoConfig

from tunefork import RefusedError, RunFailedError
from tunefork._checks import doctor as command
from tunefork._checks import preflight, supervisor
from tunefork._checks.configs import read_config, step_config, widths_of
from tunefork._checks.doctor import run_doctor
from tunefork._checks.probes import catalogue, runtime
from tunefork._checks.probes.catalogue import run_probe
from tunefork._checks.supervisor import NoStartError, Result, Subject, Task, Widths
from tunefork._commands.doctor import print_report
from tunefork._core.choices import Choice
from tunefork._devices import Capability, Cpu, Device, Precision

BF16 = Precision("bf16")


def simulate(patch, faults=""):
    """Processes started from now on have the simulator."""
    for name in [name for name in os.environ if name.startswith("TORCH_SIM")]:
        patch.delenv(name)
    patch.setenv("TORCH_SIM", "sim")
    patch.setenv("TORCH_SIM_FAULTS", faults)


class Remote(Device):
    """Stands in this process for a simulated device that only its children have."""

    name = "Simulator"
    driver = "1.0"

    def __init__(self, index=0):
        super().__init__("cpu")
        self.type, self.torch = "sim", type("Address", (), {"index": index, "__str__": lambda _: f"sim:{index}"})()

    def why_no_event_timing(self):
        return None

    def why_no_fused_adamw(self):
        return None


def with_status(report, status):
    return {(probe["name"], probe["precision"]): probe for probe in report["probes"] if probe["status"] == status}


@pytest.mark.slow
@pytest.mark.parametrize("is_cold", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_cpu_passes(is_cold, request, capsys):
    if is_cold:
        request.getfixturevalue("cold_probes")
    report = run_doctor("cpu")
    assert report["ok"], with_status(report, "failed")
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    assert report["capabilities"]["event_timing"] == {"available": False, "reason": Cpu().why_no_event_timing()}
    assert ("event timing", "fp32") in with_status(report, "skipped")
    assert ("full step, fast paths", "fp16") in with_status(report, "passed")
    assert not capsys.readouterr().out
    print_report(report)
    assert capsys.readouterr().out.endswith("agrees with the CPU.\n")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_sound_simulator_passes(monkeypatch):
    simulate(monkeypatch)
    done = subprocess.run([warm.python(), "-m", "tunefork", "doctor", "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["device"]["type"] == "sim"
    assert {name for name, _ in with_status(report, "skipped")} <= {"fused AdamW", "bitsandbytes NF4"}


# Each fault, and the probe that is the first to fail under it.
FIRST_TO_FAIL = {
    "large_matmul": ("large matmul", "bf16"),
    "wide_matmul": ("head matmul", "fp32"),
    "one_output_linear": ("one-output linear", "fp32"),
    "baddbmm_nan": ("baddbmm", "fp32"),
    "softmax_width": ("softmax", "fp32"),
    "multinomial": ("multinomial", "fp32"),
    "long_keys": ("SDPA, many keys", "bf16"),
    "strided_value": ("SDPA, strided values", "fp32"),
    "masked_row_nan": ("SDPA, empty row", "fp32"),
    "causal_leak": ("causal SDPA", "bf16"),
    "causal_backward_nan": ("causal SDPA", "fp32"),
    "strided_addcdiv": ("AdamW", "fp32"),
    "fused_adamw": ("fused AdamW", "fp32"),
    "silu_backward": ("LoRA step, plain", "fp32"),
}
# A fault and a training step, and the module that the step must name.
DEPARTURES = {
    ("silu_backward", "LoRA step, plain", "fp32"): "model.layers.1.mlp.act_fn",
    ("silu_backward", "full step, fast paths", "fp32"): "model.layers.1",
    ("causal_leak", "full step, plain", "bf16"): "model.layers.0.self_attn",
    ("causal_backward_nan", "LoRA step, fast paths", "fp16"): "model.layers.1",
    ("fused_adamw", "LoRA step, fast paths", "fp32"): None,
}
# A fault that the device's own queries find, so that it is not offered.
NOT_OFFERED = {"saturate": ("overflow", "fp16"), "fake_float64": ("float64", "fp32")}
# One process tries all the faults, since starting one costs more than its probes.
TRY_FAULTS = """
import json, sys
from dataclasses import asdict
import torch
from tunefork._devices import choose_device
from tunefork._checks.probes.catalogue import all_tasks, run_probe
from tunefork._checks.doctor import _subject
from tunefork._checks.supervisor import Task

for fault, task, model in json.loads(sys.argv[1]):
    device, subject = choose_device("sim").value, _subject("sim", model, False)
    device.why_no_fused_adamw = lambda: None
    slow = {"long matmul", "multinomial"} - {fault}
    tasks = [Task(*task)] if task else [t for t in all_tasks() if t.precision != "fp16" and t.name not in slow]
    with torch.sim.faults(fault):
        for task in tasks:
            if (result := run_probe(task, device, subject)).status == "failed":
                break
    print(json.dumps(asdict(result)))
"""


@pytest.fixture(scope="module")
def under_fault(tmp_path_factory):
    """By fault and probe, its result; with None for the probe, the first failure among all."""
    wide = tmp_path_factory.mktemp("wide")
    tiny_model(vocab_size=50_000).config.save_pretrained(wide)
    cases = [
        *((fault, None, str(wide) if fault == "wide_matmul" else None) for fault in FIRST_TO_FAIL),
        *((fault, (name, precision), None) for fault, name, precision in DEPARTURES),
        *((fault, task, None) for fault, task in NOT_OFFERED.items()),
        ("wide_matmul", ("head matmul", "fp32"), None),
        ("wide_matmul", ("LoRA step, plain", "fp32"), str(wide)),
    ]
    with pytest.MonkeyPatch.context() as patch:
        simulate(patch)
        done = subprocess.run([warm.python(), "-c", TRY_FAULTS, json.dumps(cases)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = [Result(**json.loads(line)) for line in done.stdout.splitlines()]
    return {(fault, task): result for (fault, task, _), result in zip(cases, results, strict=True)}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FIRST_TO_FAIL)
def test_a_fault_is_caught_by_its_own_probe(under_fault, fault):
    result = under_fault[fault, None]
    assert (result.task, result.status) == (FIRST_TO_FAIL[fault], "failed"), result.detail
    assert "it raised" not in result.detail


@pytest.mark.slow
def test_a_fault_of_the_backward_pass_is_called_so(under_fault):
    assert "gradient" in under_fault["causal_backward_nan", None].detail
    assert "backward" in under_fault["silu_backward", None].detail


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "name", "precision"), DEPARTURES)
def test_a_step_names_the_module_that_departs(under_fault, fault, name, precision):
    result = under_fault[fault, (name, precision)]
    assert (result.status, result.module) == ("failed", DEPARTURES[fault, name, precision]), result.detail
    assert (result.module or "AdamW's update") in result.detail


@pytest.mark.slow
def test_only_the_real_vocabulary_shows_a_fault_of_wide_products(under_fault):
    assert under_fault["wide_matmul", ("head matmul", "fp32")].status == "passed"
    assert under_fault["wide_matmul", ("LoRA step, plain", "fp32")].module == "lm_head"


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "reason"), [("saturate", "saturates"), ("fake_float64", "stays float32")])
def test_what_a_device_does_not_offer_is_skipped_with_the_reason(under_fault, fault, reason):
    result = under_fault[fault, NOT_OFFERED[fault]]
    assert result.status == "skipped"
    assert reason in result.detail


@pytest.mark.slow
def test_an_abort_and_a_hang_each_cost_one_probe(monkeypatch, capsys):
    simulate(monkeypatch, "matmul_abort,event_hang")
    tasks = [("matmul", "bf16"), ("event timing", "fp32"), ("softmax", "bf16"), ("copy", "fp32")]
    monkeypatch.setattr(command, "all_tasks", lambda: [Task(*task) for task in tasks])
    monkeypatch.setattr(command, "choose_device", lambda _: Choice(Remote(), ""))
    report = run_doctor(time_limit=4)
    failed = with_status(report, "failed")
    assert not report["ok"]
    assert list(failed) == tasks[:2]
    assert "ended its process" in failed[tasks[0]]["detail"]
    assert "hung" in failed[tasks[1]]["detail"]
    assert list(with_status(report, "skipped")) == [tasks[2]]
    assert list(with_status(report, "passed")) == [tasks[3]]
    print_report(report)
    assert capsys.readouterr().out.splitlines()[-1].startswith("First to disagree: matmul in bf16")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe", "lfm2"])
def test_a_step_is_built_from_a_config_alone(tmp_path, family):
    tiny_model(family).config.save_pretrained(tmp_path)
    subject = Subject("cpu", widths_of(read_config(str(tmp_path), False)), str(tmp_path))
    for task in (Task("LoRA step, fast paths", "bf16"), Task("full step, fast paths", "fp32")):
        result = run_probe(task, Cpu(), subject)
        assert result.status == "passed", result.detail


def test_a_deep_model_keeps_one_layer_of_each_kind(tmp_path):
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    tiny_model("gemma3_text", num_hidden_layers=8, layer_types=kinds * 2).config.save_pretrained(tmp_path)
    config = step_config(Subject("cpu", model=str(tmp_path)))
    assert (config.num_hidden_layers, config.layer_types) == (2, kinds[2:])


def test_a_bad_request_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="Cannot load the model"):
        run_doctor("cpu", model=str(tmp_path))
    with pytest.raises(RefusedError, match="--time-limit"):
        run_doctor("cpu", time_limit=0)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Scripted:
    """In place of the child: every probe passes, but for those that are given another result."""

    def __init__(self, patch, **others):
        self.asked, self._others = [], others
        patch.setattr(preflight, "run_probes", self)

    def __call__(self, subject, tasks, time_limit):
        self.asked.append([task.name for task in tasks])
        return [Result(*task, **self._others.get(task.name, {"status": "passed"})) for task in tasks]


@pytest.mark.slow
def test_the_preflight_withdraws_what_has_a_fallback_and_remembers(monkeypatch, cache, capsys):
    simulate(monkeypatch, "causal_leak,multinomial,baddbmm_nan,one_output_linear,masked_row_nan")
    first = preflight.run_preflight(Remote(), BF16, plain=True)
    assert "explicit attention masks" in capsys.readouterr().err
    child = Scripted(monkeypatch)
    second = preflight.run_preflight(Remote(), BF16, plain=True)
    assert set(second.choices) == {"probes", "causal_flag"}
    for device in (each.applied_to(Remote(), BF16) for each in (first, second)):
        assert "causal SDPA in bf16" in device.lacks(Capability.CAUSAL_FLAG)
        assert not device.lacks(Capability.SDPA)
    assert not child.asked


@pytest.mark.slow
def test_the_preflight_stops_a_run_that_has_no_fallback(monkeypatch, cache):
    simulate(monkeypatch, "large_matmul")
    with pytest.raises(RunFailedError, match=r"large matmul in bf16.*--precision fp32.*tunefork doctor"):
        preflight.run_preflight(Remote(), BF16, plain=True)
    child = Scripted(monkeypatch)
    with pytest.raises(RunFailedError, match="To probe again"):
        preflight.run_preflight(Remote(), BF16, plain=True)
    assert not child.asked


def test_the_preflight_leaves_the_cpu_alone(monkeypatch, cache):
    child = Scripted(monkeypatch)
    assert preflight.run_preflight(Cpu(), BF16, plain=False).choices == {}
    assert not child.asked


def test_plain_adamw_matters_only_where_it_runs(monkeypatch, cache):
    failed = {"status": "failed"}
    Scripted(monkeypatch, AdamW=failed)
    preflight.run_preflight(Remote(), BF16, plain=False)
    with pytest.raises(RunFailedError, match=r"AdamW in fp32.*--device cpu"):
        preflight.run_preflight(Remote(), BF16, plain=True)
    Scripted(monkeypatch, **{"fused AdamW": failed})
    found = preflight.run_preflight(Remote(), Precision("fp16"), plain=False)
    assert found.applied_to(Remote(), Precision("fp16")).lacks(Capability.FUSED_ADAMW)


def test_another_driver_or_precision_is_probed_anew(monkeypatch, cache):
    child = Scripted(monkeypatch)
    for driver, precision in [("1.0", "bf16"), ("1.0", "bf16"), ("1.1", "bf16"), ("1.1", "fp32")]:
        monkeypatch.setattr(Remote, "driver", driver)
        preflight.run_preflight(Remote(), Precision(precision), plain=False)
    assert len(child.asked) == 3


def test_a_time_out_or_a_lack_of_memory_is_not_remembered(monkeypatch, cache):
    passing = {"repeatable": False, "detail": "for now"}
    others = {"large matmul": {"status": "skipped", **passing}, "event timing": {"status": "failed", **passing}}
    child = Scripted(monkeypatch, **others)
    for _ in range(2):
        assert "could not run" in preflight.run_preflight(Remote(), BF16, plain=False).choices["probes"].reason
    assert child.asked[1] == list(others)


def probe_here(patch, name, run):
    """The preflight's probes run in this process on the CPU, and all pass but `name`, which does `run`."""
    asked = []

    def run_probes(subject, tasks, time_limit):
        asked.extend(task.name for task in tasks)
        return [run_probe(task, Cpu(), subject) if task.name == name else Result(*task, "passed") for task in tasks]

    patch.setitem(catalogue.PROBES, name, catalogue.Probe(run))
    patch.setattr(preflight, "run_probes", run_probes)
    return asked


def test_an_error_stops_this_run_and_not_the_next(monkeypatch, cache):
    def busy(trial):
        raise RuntimeError("the device is busy or unavailable")

    probe_here(monkeypatch, "matmul", busy)
    with pytest.raises(RunFailedError, match="run again"):
        preflight.run_preflight(Remote(), BF16, plain=False)
    asked = probe_here(monkeypatch, "matmul", lambda trial: None)
    preflight.run_preflight(Remote(), BF16, plain=False)
    assert asked == ["matmul"]


def test_a_skip_is_not_remembered(monkeypatch, cache):
    child = Scripted(monkeypatch, copy={"status": "skipped"})
    for _ in range(2):
        preflight.run_preflight(Remote(), BF16, plain=False)
    assert child.asked[1] == ["copy"]


@pytest.mark.parametrize(("gap", "said"), [(5e-4, "TF32.*'high'.*Unset TORCH_ALLOW_TF32"), (0.5, "another driver")])
def test_tf32_is_blamed_for_what_it_explains(monkeypatch, cache, gap, said):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: "high")
    probe_here(monkeypatch, "matmul", lambda trial: trial.judge("the output", gap, 1e-4))
    with pytest.raises(RunFailedError, match=said):
        preflight.run_preflight(Remote(), Precision("fp32"), plain=False)


def test_another_device_model_or_tf32_setting_is_probed_anew_and_another_host_name_is_not(monkeypatch, cache):
    child = Scripted(monkeypatch)
    preflight.run_preflight(Remote(), BF16, plain=False)
    preflight.run_preflight(Remote(1), BF16, plain=False)
    preflight.run_preflight(Remote(), BF16, plain=False, config=AutoConfig.for_model("llama"))
    monkeypatch.setattr("platform.node", lambda: "another host")
    preflight.run_preflight(Remote(), BF16, plain=False)
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: "medium")
    preflight.run_preflight(Remote(), BF16, plain=False)
    assert len(child.asked) == 4


def test_ranks_can_probe_at_the_same_moment(monkeypatch, cache, capsys):
    child = Scripted(monkeypatch)
    for _ in range(2):
        child.asked.clear()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda index: preflight.run_preflight(Remote(index), BF16, plain=False), [0, 1, 2, 3] * 2))
    assert not child.asked
    assert len(list(cache.rglob("*.*"))) == 4
    assert "warning" not in capsys.readouterr().err


def test_a_ranks_child_is_no_rank(monkeypatch):
    def start(command, env, **_):
        raise InterruptedError({"RANK", "WORLD_SIZE"} & set(env))

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(subprocess, "Popen", start)
    with pytest.raises(InterruptedError, match=r"set\(\)"):
        next(supervisor.run_probes(Subject("cpu"), [Task("copy", "fp32")], 1))


@pytest.mark.parametrize(
    ("probe", "family", "sizes", "is_met"),
    [
        ("SDPA, expanded keys", "llama", {"num_key_value_heads": 2}, False),
        ("SDPA, expanded keys", "llama", {"num_key_value_heads": 1}, True),
        ("SDPA, narrow values", "llama", {}, False),
        ("SDPA, narrow values", "deepseek_v3", {}, True),
    ],
)
def test_a_rare_fault_of_sdpa_counts_only_for_a_model_that_meets_it(monkeypatch, cache, probe, family, sizes, is_met):
    Scripted(monkeypatch, **{probe: {"status": "failed"}})
    found = preflight.run_preflight(Remote(), BF16, plain=False, config=AutoConfig.for_model(family, **sizes))
    assert bool(found.applied_to(Remote(), BF16).lacks(Capability.SDPA)) == is_met


@pytest.mark.slow
def test_the_preflight_probes_at_the_models_vocabulary(monkeypatch, cache):
    simulate(monkeypatch, "wide_matmul")
    with pytest.raises(RunFailedError, match=r"head matmul in bf16.*x50000: the output"):
        preflight.run_preflight(Remote(), BF16, plain=True, config=tiny_model(vocab_size=50_000).config)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_quick_product_passes_on_the_cpu(precision):
    subject = Subject("cpu", Widths(hidden=96, vocabulary=20_000), quick=True)
    result = run_probe(Task("head matmul", precision), Cpu(), subject)
    assert result.status == "passed", result.detail


@pytest.mark.slow
def test_a_device_with_no_memory_to_spare_is_inconclusive(monkeypatch, capsys):
    simulate(monkeypatch)
    monkeypatch.setenv("TORCH_SIM_MEMORY", "200")
    tasks = [task for task in catalogue.all_tasks() if task.name not in catalogue.STEP_PROBES]
    monkeypatch.setattr(command, "all_tasks", lambda: tasks)
    monkeypatch.setattr(command, "choose_device", lambda _: Choice(Remote(), ""))
    report = run_doctor()
    assert (report["ok"], report["verdict"]) == (False, "inconclusive"), with_status(report, "failed")
    print_report(report)
    assert capsys.readouterr().out.splitlines()[-1].startswith("Inconclusive")


@pytest.mark.slow
def test_the_doctor_names_a_card_that_torch_cannot_use(monkeypatch, capsys):
    monkeypatch.setattr(command, "all_tasks", list)
    monkeypatch.setattr(command, "unusable_accelerators", lambda: ["Install another build."])
    report = run_doctor("cpu")
    assert report["unusable"] == ["Install another build."]
    print_report(report)
    assert "Install another build." in capsys.readouterr().out


@pytest.mark.slow
def test_listing_devices_survives_a_kernel_that_aborts(monkeypatch):
    simulate(monkeypatch, "matmul_abort")
    monkeypatch.setenv("TORCH_SIM_DEVICES", "1")
    done = subprocess.run([warm.python(), "-m", "tunefork", "devices", "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    simulated, _ = json.loads(done.stdout)["devices"]
    assert "ended its process" in simulated["missing"]["bf16"]
    assert {"fp16", "collectives", "fsdp"} <= set(simulated["capabilities"])


@pytest.mark.parametrize(("idle_blocks", "status"), [(2, "passed"), (1000, "failed")])
def test_free_memory_may_stand_still_while_an_allocator_has_idle_room(monkeypatch, idle_blocks, status):
    held = weakref.WeakSet()

    class Block:
        def __init__(self, trial):
            held.add(self)

    class Caching(Device):
        def synchronize(self):
            pass

        def total_memory(self):
            return 2**33

        def free_memory(self):
            return 2**32 - 2**25 * max(0, len(held) - idle_blocks)

    monkeypatch.setattr(runtime, "_take_block", Block)
    assert run_probe(Task("free memory", "fp32"), Caching("cpu"), Subject("cpu")).status == status


@pytest.mark.slow
def test_a_child_that_cannot_reach_the_device_does_not_stop_the_run(cache, monkeypatch, capsys):
    monkeypatch.delenv("TORCH_SIM", raising=False)
    assert "cannot reach the device" in preflight.run_preflight(Remote(), BF16, plain=False).choices["probes"].reason
    assert "warning" in capsys.readouterr().err


def test_a_child_that_cannot_reach_the_device_fails_the_doctor(monkeypatch):
    def refuse(subject, tasks, time_limit):
        raise NoStartError("no way in", tasks)

    monkeypatch.setattr(command, "run_probes", refuse)
    assert not run_doctor("cpu")["ok"]


@pytest.mark.parametrize("damage", ["", "[]", '{"results": [{"name": 1}]}', '{"results": 3}'])
def test_a_damaged_cache_is_ignored(monkeypatch, cache, damage):
    child = Scripted(monkeypatch)
    preflight.run_preflight(Remote(), BF16, plain=False)
    (file,) = cache.rglob("*.*")
    file.write_text(damage)
    preflight.run_preflight(Remote(), BF16, plain=False)
    assert child.asked[0] == child.asked[1]


def test_a_cache_that_cannot_be_written_only_warns(monkeypatch, cache, capsys):
    Scripted(monkeypatch)
    cache.write_text("a file where the folder should be")
    preflight.run_preflight(Remote(), BF16, plain=False)
    assert "TUNEFORK_CACHE" in capsys.readouterr().err


@pytest.mark.slow
def test_operator_probes_need_no_transformers():
    code = "import sys, tunefork._checks.probes.child; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


# Each rank tries all the cases in one process group, since starting it costs more than the probes.
TRY_COLLECTIVES = """
import json, os, time
import torch, torch.distributed as dist
from tunefork._checks.probes import collectives

is_first = os.environ["RANK"] == "0"
dist.init_process_group("simccl")
for faults in ([], [] if is_first else ["wrong_sum"]):
    with torch.sim.faults(*faults):
        print(json.dumps(collectives.check_collectives({"device": "sim", "time_limit": 60})), flush=True)
if not is_first:
    collectives._ON_HOST["host maximum"] = lambda case: time.sleep(60)
collectives.check_collectives({"device": "sim", "time_limit": 1 if is_first else 3})
"""


@pytest.fixture(scope="module")
def first_rank():
    """Rank 0's results when all is sound and when only rank 1 sums wrongly, and its end when rank 1 hangs."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    with pytest.MonkeyPatch.context() as patch:
        simulate(patch)
        shared = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    arguments = [warm.python(), "-c", TRY_COLLECTIVES]
    first, second = ({**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in "01")
    with subprocess.Popen(arguments, env=second, stdout=subprocess.DEVNULL) as other:
        try:
            done = subprocess.run(arguments, env=first, capture_output=True, text=True, timeout=240)
        finally:
            other.kill()
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[{")]
    assert len(results) == 2, done.stderr
    return *results, done


@pytest.mark.slow
def test_collectives_pass_on_two_sound_ranks(first_rank):
    sound, _, _ = first_rank
    assert [probe["status"] for probe in sound] == ["passed"] * 16


@pytest.mark.slow
def test_a_wrong_sum_on_another_rank_reaches_the_report(first_rank, monkeypatch, capsys):
    _, wrong, _ = first_rank
    monkeypatch.setattr(command, "all_tasks", list)
    report = run_doctor("cpu", collectives=lambda: wrong)
    assert not report["ok"]
    assert {name for name, _ in with_status(report, "failed")} == {"all-reduce", "async all-reduce", "reduce-scatter"}
    print_report(report)
    assert "First to disagree: all-reduce in fp32: at size 1, rank 1 of 2" in capsys.readouterr().out


@pytest.mark.slow
def test_a_rank_that_waits_too_long_names_the_probe_and_ends(first_rank):
    *_, done = first_rank
    assert done.returncode == 1
    assert "host maximum in fp32 hung" in done.stderr


def test_a_lost_rank_is_a_failed_probe(monkeypatch):
    def lose_a_rank():
        raise RunFailedError("rank 1 was killed")

    monkeypatch.setattr(command, "all_tasks", list)
    report = run_doctor("cpu", collectives=lose_a_rank)
    assert not report["ok"]
    assert with_status(report, "failed")["collectives", "fp32"]["detail"] == "rank 1 was killed"
