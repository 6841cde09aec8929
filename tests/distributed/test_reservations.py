import json
import stat
from types import SimpleNamespace

import pytest
import warm
from launch_entries import add_ranks, announced, command, describe, finish, idle, running, survivors, wait_for

from tunefork._config import LaunchSettings
from tunefork._core.errors import RefusedError
from tunefork._devices import Device
from tunefork._devices.amd import Amd
from tunefork._devices.ascend import Ascend
from tunefork._devices.intel import Intel
from tunefork._devices.masks import mask_for
from tunefork._devices.nvidia import Nvidia
from tunefork._distributed.launch import launch, reserve_devices, visibility_mask


def of_type(vendor, kind):
    """torch refuses the name of a plug-in that it has not loaded."""
    device = vendor("meta")
    device.type = kind
    return device


NVIDIA, AMD, INTEL, ASCEND = Nvidia("cuda"), Amd("cuda"), Intel("xpu"), of_type(Ascend, "npu")
CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
ZE, SELECTOR, RT = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "ASCEND_RT_VISIBLE_DEVICES"
SIM = "SIM_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def locks(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFORK_LOCKS", str(tmp_path / "locks"))
    return tmp_path / "locks"


@pytest.fixture
def pretend(monkeypatch):
    """Makes this process see the simulator's devices, without loading it."""

    def see(count, kind="sim"):
        devices = [of_type(Ascend if kind == "npu" else Device, kind)] * count
        monkeypatch.setattr("tunefork._devices.find_accelerators", lambda: devices)
        monkeypatch.setattr("tunefork._devices.detection.find_accelerators", lambda: devices)

    return see


@pytest.mark.parametrize(
    ("device", "inherited", "indices", "expected"),
    [
        (NVIDIA, {}, [3, 2], {CUDA: "3,2"}),
        (NVIDIA, {CUDA: "4,5, 6,7"}, [2, 1], {CUDA: "6,5"}),
        (NVIDIA, {CUDA: "GPU-8f,GPU-1c"}, [1], {CUDA: "GPU-1c"}),
        (NVIDIA, {CUDA: "MIG-aa,MIG-GPU-1c/2/0"}, [1], {CUDA: "MIG-GPU-1c/2/0"}),
        (NVIDIA, {ROCR: "5,6"}, [1], {CUDA: "1"}),
        (AMD, {ROCR: "4,5,6"}, [2, 1], {HIP: "2,1", CUDA: "2,1"}),
        (AMD, {ROCR: "4,5,6", CUDA: "2,0"}, [0], {HIP: "2", CUDA: "2"}),
        (AMD, {HIP: "3,1", CUDA: "0,2"}, [1], {HIP: "1", CUDA: "1"}),
        (INTEL, {ZE: ""}, [3, 1], {ZE: "1,3"}),
        (INTEL, {ZE: "10,2,7"}, [2, 0], {ZE: "2,10"}),
        (INTEL, {ZE: "1.1,0.1,1.0", "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}, [1], {ZE: "1.0,1.1"}),
        (INTEL, {ZE: "4,5,6,7", SELECTOR: "level_zero:1,3"}, [1], {ZE: "7", SELECTOR: "level_zero:*"}),
        (INTEL, {SELECTOR: "level_zero:gpu"}, [1], {ZE: "1"}),
        (ASCEND, {}, [10, 2], {RT: "2,10"}),
        (ASCEND, {RT: "4,5,6,7"}, [3, 1], {RT: "5,7"}),
        (of_type(Device, "mlu"), {"MLU_VISIBLE_DEVICES": "2,3"}, [1], {"MLU_VISIBLE_DEVICES": "3"}),
        (of_type(Device, "musa"), {}, [1], {"MUSA_VISIBLE_DEVICES": "1"}),
        (of_type(Device, "hpu"), {"HABANA_VISIBLE_MODULES": "4,5"}, [0], {"HABANA_VISIBLE_MODULES": "4"}),
    ],
)
def test_a_mask_counts_within_the_inherited_one(device, inherited, indices, expected):
    assert mask_for(device, inherited).environment(indices) == expected


def test_a_selector_that_cannot_be_followed_is_refused():
    with pytest.raises(RefusedError, match="as in level_zero:0,1"):
        mask_for(INTEL, {SELECTOR: "level_zero:*;!level_zero:0"}).environment([0])


def test_physical_names_see_through_every_layer(monkeypatch):
    assert mask_for(AMD, {ROCR: "4,GPU-9e", HIP: "1"}).physical_name(0) == "GPU-9e"
    assert mask_for(INTEL, {ZE: "4,5", SELECTOR: "level_zero:1"}).physical_name(0) == "5"
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(uuid="8f00"))
    names = [mask_for(NVIDIA, {CUDA: entry}).physical_name(0) for entry in ("3", "GPU-8f", "MIG-aa")]
    assert names == ["8f00", "8f00", "MIG-aa"]


def test_reservations_exclude_each_other_whatever_their_masks(pretend, monkeypatch, locks):
    pretend(4)
    with reserve_devices(devices=[2]):
        pretend(2)
        monkeypatch.setenv(SIM, "2,3")
        with pytest.raises(RefusedError, match="Asked for 2 sim devices, with 1 of 2 free: other jobs hold 0"):
            reserve_devices(2).__enter__()
        with reserve_devices() as second:
            assert (second.indices, second.environment) == ([1], {SIM: "3"})
            assert {stat.S_IMODE(path.stat().st_mode) for path in [locks, *locks.iterdir()]} == {0o777, 0o666}
    with reserve_devices(2) as both:
        assert both.environment == visibility_mask([0, 1]) == {SIM: "2,3"}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"count": 5}, "Asked for 5 sim devices, and this host shows 4"),
        ({"count": 0}, "Ask for 1 to 4"),
        ({"devices": [1, 4]}, "no sim device 4: this host shows 4"),
        ({"devices": [1, 1]}, "each once"),
        ({"count": 2, "devices": [1]}, "one of the two"),
        ({"device": "sim:1"}, "only their type"),
    ],
)
def test_a_reservation_that_cannot_be_served_is_refused(asked, message, pretend):
    pretend(4)
    with pytest.raises(RefusedError, match=message):
        reserve_devices(**asked).__enter__()


def test_a_mask_that_does_not_confine_is_refused(pretend, monkeypatch):
    pretend(4, "other")
    monkeypatch.setenv("TORCH_SIM", "sim")
    with pytest.raises(RefusedError, match="With OTHER_VISIBLE_DEVICES=0, a rank sees 4 devices instead of 1"):
        launch(describe, {}, LaunchSettings(nproc=1), "auto")


@pytest.mark.parametrize(
    ("kind", "mask", "physical"), [("sim", {SIM: "3,2,1"}, [2, 1]), ("npu", {RT: "1,2,3"}, [2, 3])]
)
@pytest.mark.sampled(every=2)
@pytest.mark.exhaustive
def test_two_jobs_get_different_devices_until_one_is_killed(kind, mask, physical, tmp_path, pretend, monkeypatch):
    for name, value in mask.items():
        monkeypatch.setenv(name, value)
    pretend(3, kind)
    with running(command(idle, {"folder": tmp_path}, "auto", nproc=1), TORCH_SIM=kind) as first:
        wait_for(lambda: announced(tmp_path) or first.poll() is not None)
        with running(command(add_ranks, {}, "auto", warm.python(), nproc=2), TORCH_SIM=kind) as second:
            status, out, err = finish(second)
        assert status == 0, err
        assert json.loads(out) == {"sum": 3, "physical": physical, "listening": ["127.0.0.1"]}
        assert "warns rank 0" in err
        assert "rank 1" not in err
        with pytest.raises(RefusedError, match="2 of 3 free"):
            reserve_devices(3).__enter__()
        first.kill()
        first.wait()
        with reserve_devices(3):
            wait_for(lambda: not survivors(tmp_path), 5)
