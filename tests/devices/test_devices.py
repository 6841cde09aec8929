"""Choosing a device and a precision. Vendors' own calls are stood in for; the arithmetic runs on the CPU."""

import os
from types import SimpleNamespace

import pytest
import torch
from oracles import column

from tunefork import RefusedError
from tunefork._core.choices import Choice
from tunefork._devices import Cpu, Device, choose_device, choose_precision
from tunefork._devices.apple import Apple
from tunefork._job import hardware


@pytest.fixture
def accelerators(monkeypatch):
    def present(type, count, hip=None):
        found = SimpleNamespace(type=type) if count else None
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: found)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr(torch.version, "hip", hip)

    return present


@pytest.mark.parametrize(
    ("type", "hip", "vendor"),
    [
        ("cuda", None, "NVIDIA"),
        ("cuda", "7.0", "AMD"),
        ("xpu", None, "Intel"),
        ("mps", None, "Apple"),
        ("hpu", None, "unknown"),
    ],
)
def test_auto_takes_the_first_accelerator_of_any_vendor(accelerators, type, hip, vendor):
    accelerators(type, 2, hip)
    device = choose_device("auto").value
    assert (device.vendor, device.torch) == (vendor, torch.device(type, 0))
    assert choose_device(f"{type.upper()}:1").value.torch.index == 1
    assert choose_device("cpu").value.type == "cpu"


def test_an_absent_device_is_refused_with_what_was_found(accelerators, monkeypatch):
    monkeypatch.setattr(Device, "name", "Card")
    accelerators("cuda", 1)
    for request in ("cuda:1", "rocm", "xpu"):
        with pytest.raises(RefusedError, match=r"finds cuda:0 \(Card\), cpu"):
            choose_device(request)
    accelerators("cuda", 0)
    assert choose_device("auto").value.type == "cpu"


def test_an_old_torch_is_refused_and_a_vendors_prerelease_is_not(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.11.0a0+git1234")
    assert choose_device("cpu").value.type == "cpu"
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(RefusedError, match=r"2\.11 or later"):
        choose_device("cpu")


@pytest.mark.parametrize(("features", "expected"), [({"avx2": True}, "fp32"), ({"amx_bf16": True}, "bf16")])
def test_a_cpu_gets_bf16_only_where_it_is_native(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert choose_precision("auto", Cpu()).value.name == expected


def test_a_precision_that_autocast_ignores_is_refused(monkeypatch):
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda type, dtype: autocast(type, dtype, enabled=False))
    with pytest.raises(RefusedError, match=r"cannot train in bf16.*--precision fp32"):
        choose_precision("bf16", Cpu())


def test_fp16_is_refused_where_an_overflow_saturates(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "exp", lambda x: torch.exp(x).nan_to_num())
    with pytest.raises(RefusedError, match="loss scaling cannot work"):
        choose_precision("fp16", Cpu())


class MacOnTheCpu(Apple):
    in_use, synchronize, free_memory, peak_memory = Cpu.in_use, Cpu.synchronize, Cpu.free_memory, Cpu.peak_memory


@pytest.mark.slow
@pytest.mark.parametrize(("macos", "expected"), [(13, "fp16"), (14, "bf16")])
def test_a_mac_gets_bf16_exactly_where_it_has_it(sft, monkeypatch, macos, expected):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: macos >= major)
    monkeypatch.setattr(hardware, "choose_device", lambda *_: Choice(MacOnTheCpu("cpu"), "a stand-in"))
    run = sft(precision="auto", steps=1)
    assert run.info["precision"] == expected
    assert column(run, "grad_norm")[0] > 0


def test_a_reading_that_a_plugin_lacks_is_absent_not_zero():
    bare = Device("cpu")
    assert (bare.free_memory(), bare.peak_memory(), bare.name) == (None, None, "cpu")


def test_out_of_memory_is_known_by_type_or_by_message():
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    errors = [real.value, torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory"), RuntimeError("shape")]
    assert [Cpu().is_out_of_memory(error) for error in errors] == [True, True, True, False]


@pytest.mark.parametrize(
    "message",
    [
        "Invalid buffer size: 34.50 GiB",
        "Native API failed. Native API returns: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)",
        "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    ],
)
def test_out_of_memory_is_known_in_apples_and_intels_words(message):
    assert Device("cpu").is_out_of_memory(RuntimeError(message))


def test_a_query_that_torch_refuses_with_a_value_error_is_absent(monkeypatch):
    def refuse(_):
        raise ValueError("cpu doesn't match the current accelerator None.")

    monkeypatch.setattr(torch.accelerator, "get_memory_info", refuse)
    assert Device("cpu").total_memory() is None


@pytest.mark.parametrize(("device", "most_sizes", "most_waste"), [(Device("cpu"), 32, 1 / 32), (Cpu(), 128, 1 / 128)])
def test_rows_are_rounded_up_to_a_few_sizes(device, most_sizes, most_waste):
    rows = range(4097, 8193)
    assert len({device.rounded_rows(each) for each in rows}) == most_sizes
    assert all(each <= device.rounded_rows(each) <= each * (1 + most_waste) for each in range(1, 9000))


def test_onednns_caches_are_bounded_unless_the_user_has_sized_them(monkeypatch):
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "5000")
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    with Cpu().in_use():
        assert (os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"], os.environ["LRU_CACHE_CAPACITY"]) == ("128", "5000")
