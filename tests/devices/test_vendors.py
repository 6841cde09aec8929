"""Each vendor's file against its documented behaviour, with torch's vendor calls stood in for."""

import json
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn.attention import current_flash_attention_impl

from tunefork._cli import main
from tunefork._devices import Capability, Cpu, Device, Precision, choose_peak_flops, host, unusable_accelerators, upload
from tunefork._devices.amd import Amd
from tunefork._devices.apple import Apple
from tunefork._devices.ascend import Ascend
from tunefork._devices.intel import Intel
from tunefork._devices.nvidia import Nvidia
from tunefork._distributed.ranks import join_ranks
from tunefork._kernels.candidates import Operator, best_known


def broken(*_):
    raise RuntimeError("INTERNAL ASSERT FAILED")


@pytest.mark.parametrize(("major", "native"), [(7, False), (8, True)])
def test_nvidia_does_not_count_emulated_bf16(monkeypatch, major, native):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or major >= 8
    )
    assert (not Nvidia("cuda", 0).lacks(Capability.NATIVE_BF16)) == native


@pytest.mark.parametrize(("bf16_rate", "native"), [(10.0, False), (95.0, True)])
def test_amd_times_bf16_since_torch_always_says_yes(monkeypatch, bf16_rate, native):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(Amd, "measured_flops", lambda _, dtype: bf16_rate if dtype == torch.bfloat16 else 100.0)
    assert (not Amd("cuda", 0).lacks(Capability.NATIVE_BF16)) == native


@pytest.mark.parametrize("vendor", [Nvidia, Amd])
@pytest.mark.parametrize("was_enabled", [True, False])
def test_cudnns_attention_is_off_for_a_whole_job_and_then_restored(vendor, was_enabled, monkeypatch, request):
    def job():
        with vendor("cuda", 0).in_use():
            assert not torch.backends.cuda.cudnn_sdp_enabled()
            broken()

    request.addfinalizer(partial(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled()))
    torch.backends.cuda.enable_cudnn_sdp(was_enabled)
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    with pytest.raises(RuntimeError, match="INTERNAL"):
        job()
    assert torch.backends.cuda.cudnn_sdp_enabled() == was_enabled


@pytest.mark.parametrize("own", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_nvidia_gets_expandable_segments_unless_the_user_has_set_the_allocator(own, monkeypatch):
    monkeypatch.setattr("os.environ", {own: "max_split_size_mb:128"} if own else {})
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("platform.release", lambda: "6.8.0")
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", (seen := []).append)
    with Nvidia("cuda", 0).in_use():
        assert seen == ([] if own else ["expandable_segments:True"])


@pytest.mark.parametrize(("capability", "is_offered"), [((7, 5), False), ((8, 0), True)])
def test_a_t4_compiles_pointwise_kernels_and_no_attention(capability, is_offered, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr("tunefork._devices.base.find_spec", lambda _: True)
    offered = [
        not Nvidia("cuda", 0).lacks(each) for each in (Capability.TRITON, Capability.VARLEN, Capability.COMPILER)
    ]
    assert offered == [is_offered, is_offered, True]


@pytest.mark.parametrize(("major", "precision", "names"), [(8, "bf16", ["varlen"]), (8, "fp32", []), (7, "fp16", [])])
def test_a_gpu_starts_from_flashattention_where_it_has_that(major, precision, names, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    card = Nvidia("cuda", 0)
    card.withdraw(Capability.FUSED_ATTENTION, None)
    assert [each.name for each in best_known(Operator.ATTENTION, card, precision)] == names


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize(
    ("major", "source", "active"),
    [(9, "", "FA3"), (8, "", None), (10, "", None), (9, None, None), (9, "raise ImportError('another ABI')", None)],
)
def test_flashattention_3_is_active_for_a_job_on_hopper(major, source, active, tmp_path, monkeypatch, capsys):
    if source is not None:
        (tmp_path / "flash_attn_interface.py").write_text(source)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(torch.ops, "flash_attn_3", SimpleNamespace(fwd=broken, bwd=broken), raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    with patch.dict(sys.modules):
        sys.modules.pop("flash_attn_interface", None)
        with Nvidia("cuda", 0).in_use():
            assert current_flash_attention_impl() == active
    assert current_flash_attention_impl() is None
    assert ("another ABI" in capsys.readouterr().err) == bool(source)


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_cuda_without_nccl_uses_gloo(has_nccl, backend, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert Nvidia("cuda", 0).collective_backend == backend


def test_a_process_group_of_one_needs_no_hash_store(monkeypatch):
    monkeypatch.delattr(torch.distributed, "HashStore")
    with join_ranks(Cpu(), even_alone=True) as ranks:
        assert torch.distributed.get_world_size() == 1
        assert ranks.all_gather_object("own") == ["own"]


@pytest.mark.parametrize(("kind", "calls"), [("cuda", ["pin", {"non_blocking": True}]), ("mps", [{}])])
def test_an_upload_to_cuda_goes_through_pinned_memory_and_does_not_wait(kind, calls, monkeypatch):
    seen = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: seen.append("pin") or tensor)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _, **options: seen.append(options) or tensor)
    assert upload(np.arange(3, dtype=np.int32), torch.device(kind)).dtype == torch.int64
    assert seen == calls


@pytest.fixture
def intel(monkeypatch):
    def card(**properties):
        monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: SimpleNamespace(**properties))
        monkeypatch.setattr(torch.xpu, "is_bf16_supported", lambda **_: True)
        return Intel("xpu", 0)

    return card


def test_intel_without_float64_gets_no_fused_adamw(intel):
    assert "float64" in intel(has_fp64=False).lacks(Capability.FUSED_ADAMW)
    assert not intel(has_fp64=True).lacks(Capability.FUSED_ADAMW)


def test_intel_needs_matrix_units_for_native_bf16(intel):
    assert intel(has_subgroup_matrix_multiply_accumulate=False).lacks(Capability.NATIVE_BF16)
    assert not intel(has_subgroup_matrix_multiply_accumulate=True).lacks(Capability.NATIVE_BF16)


def test_an_integrated_intel_gpu_has_unknown_free_memory(intel, monkeypatch):
    monkeypatch.setattr(torch.xpu, "mem_get_info", broken)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", broken)
    assert intel().free_memory() is None


def test_ascend_asks_its_own_module_where_torchs_calls_fail(monkeypatch):
    npu = SimpleNamespace(
        mem_get_info=lambda _: (5, 9),
        max_memory_allocated=lambda _: 3,
        empty_cache=list,
        is_bf16_supported=lambda: False,
    )
    monkeypatch.setattr(Ascend, "module", npu)
    for call in ("get_memory_info", "max_memory_allocated", "empty_cache"):
        monkeypatch.setattr(torch.accelerator, call, broken)
    device = Ascend("cpu")
    assert (device.free_memory(), device.peak_memory()) == (5, 3)
    assert "910B" in device.lacks(Capability.BF16)
    assert device.needs_boolean_mask


def test_ascends_float64_is_seen_to_be_fake(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "double", torch.Tensor.float)
    assert "stays float32" in Ascend("cpu").lacks(Capability.FLOAT64)


def test_apple_avoids_events_the_causal_flag_and_torchs_memory_calls(monkeypatch):
    readings = iter([4, 7, 5])
    monkeypatch.setattr(torch, "Event", broken)
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", broken)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: next(readings))
    device = Apple("mps", 0)
    assert [device.peak_memory() for _ in range(3)] == [4, 7, 7]
    assert "hang" in device.lacks(Capability.EVENT_TIMING)
    assert device.lacks(Capability.CAUSAL_FLAG)
    assert device.head_chunk_elements < 2**31


def test_the_cpu_needs_no_accelerator_call(monkeypatch):
    monkeypatch.setattr(torch, "accelerator", None)
    device = Cpu()
    with device.in_use():
        device.synchronize()
        assert 0 < device.free_memory() <= device.total_memory()
        assert device.peak_memory() > 0


@pytest.mark.parametrize(
    ("vendor", "name", "tflops"),
    [
        (Nvidia, "NVIDIA GB200", 2500),
        (Nvidia, "NVIDIA H200", 989),
        (Nvidia, "NVIDIA H20", 148),
        (Nvidia, "NVIDIA H100 PCIe", 756),
        (Nvidia, "NVIDIA L40S", 362),
        (Nvidia, "NVIDIA A100-SXM4-80GB", 312),
        (Amd, "AMD Instinct MI250X", 191.5),
        (Nvidia, "NVIDIA RTX A4000", None),
        (Device, "A100 look-alike", None),
    ],
)
def test_a_peak_rate_is_the_makers_for_that_very_card_or_is_measured(monkeypatch, vendor, name, tflops):
    monkeypatch.setattr(vendor, "name", name)
    monkeypatch.setattr(vendor, "measured_flops", lambda *_: 1.0)
    peak = choose_peak_flops(vendor("cuda", 0), Precision("bf16"))
    assert (peak.value, "measured" in peak.reason) == ((tflops * 1e12, False) if tflops else (1.0, True))


@pytest.fixture
def idle_card(monkeypatch, tmp_path):
    """Puts a card on the PCI bus of a host where torch finds no accelerator."""

    def install(vendor, kind="0x030200", built_for=None):
        slot = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
        slot.mkdir(parents=True)
        (slot / "vendor").write_text(vendor + "\n")
        (slot / "class").write_text(kind + "\n")
        monkeypatch.setattr(host, "_SYS", tmp_path / "sys")
        built = built_for and torch.device(built_for)
        monkeypatch.setattr(
            torch.accelerator, "current_accelerator", lambda check_available=False: None if check_available else built
        )
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.mark.parametrize(
    ("card", "advice"),
    [
        (["0x10de"], "CUDA build"),
        (["0x1002", "0x120000", "cuda"], "ROCm build"),
        (["0x8086"], "XPU build"),
        (["0x19e5", "0x120000"], "torch-npu"),
        (["0x10de", "0x030000", "cuda"], "nvidia-smi"),
        (["0x8086", "0x020000"], None),
        (["0x19e5", "0x030000"], None),
    ],
)
def test_a_card_that_torch_cannot_use_is_explained(idle_card, card, advice):
    idle_card(*card)
    assert [advice in found for found in unusable_accelerators()] == ([True] if advice else [])


def test_an_idle_card_is_named_by_devices_and_at_the_start_of_a_run(idle_card, monkeypatch, sft, capsys):
    idle_card("0x10de", built_for="cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["devices"]) == 0
    assert "CUDA_VISIBLE_DEVICES='' may hide it" in capsys.readouterr().out
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    sft(device="auto", steps=1)
    assert "Install a CUDA build" in capsys.readouterr().err


def test_devices_gives_every_capability_or_the_reason_for_its_absence(device, capsys):
    assert main(["devices", "--json"]) == 0
    (found,) = [each for each in json.loads(capsys.readouterr().out)["devices"] if each["device"] == str(device)]
    assert sorted([*found["capabilities"], *found["missing"]]) == sorted(Capability)
    assert all(found["missing"].values())
    assert found["memory_bytes"] > 0


def test_another_project_can_use_the_fixture_and_the_marker(pytester):
    pytester.makeconftest('pytest_plugins = ["tunefork.testing"]')
    pytester.makepyfile("""
        import pytest, torch

        @pytest.mark.needs("float64")
        def test_runs(device):
            assert torch.ones(1, device=device).double().device == device

        @pytest.mark.needs("event_timing")
        def test_skips(device):
            assert False
    """)
    result = pytester.runpytest_inprocess("-m", "not accelerator", "-rs")
    result.assert_outcomes(passed=1, skipped=1)
    assert "cpu has no event_timing" in result.stdout.str()


def test_a_suites_own_device_is_left_alone(pytester):
    pytester.makeconftest('pytest_plugins = ["tunefork.testing"]')
    pytester.makepyfile("""
        import pytest, torch

        @pytest.mark.parametrize("device, size", [("a", 1), ("b", 2)])
        def test_parametrized(device, size):
            assert device in "ab"

        @pytest.mark.parametrize("device", ["cpu"], indirect=True)
        def test_named(device):
            assert device == torch.device("cpu")

        class TestOwnFixture:
            @pytest.fixture(params=["c", "d"])
            def device(self, request):
                return request.param

            def test_own(self, device):
                assert device in "cd"
    """)
    pytester.runpytest_inprocess("-m", "not accelerator").assert_outcomes(passed=5)
