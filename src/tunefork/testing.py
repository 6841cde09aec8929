"""A pytest plug-in that runs a test on every kind of device that torch finds.

    # conftest.py
    pytest_plugins = ["tunefork.testing"]

    @pytest.mark.needs("bf16")
    def test_my_layer(device):
        ...

`device` is a `torch.device`: the CPU, and then the first accelerator, real or simulated. `needs` skips, with the
reason, a device that lacks a capability; `tunefork devices` lists their names. `pytest -m accelerator` selects the
runs that are not on the CPU. A test that gets `device` from its own fixture or `parametrize` is left alone.
"""

from collections.abc import Iterator

import pytest
import torch

from tunefork import _devices

__all__ = ["device"]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "needs(*capabilities): skip each device that lacks one of these")
    config.addinivalue_line("markers", "accelerator: the test's `device` is not the CPU")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # Only our `device` asks for this fixture, so a suite's own `device` never meets these parameters.
    if "_tunefork_device_type" in metafunc.fixturenames:
        accelerators = [pytest.param(each.type, marks=pytest.mark.accelerator) for each in _devices.find_accelerators()]
        metafunc.parametrize("_tunefork_device_type", ["cpu", *accelerators[:1]], indirect=True)
    elif "device" not in metafunc.fixturenames and metafunc.definition.get_closest_marker("needs"):
        pytest.fail(f"{metafunc.definition.name} is marked `needs`, so it must take the `device` fixture.")


@pytest.fixture
def _tunefork_device_type(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def device(request: pytest.FixtureRequest, _tunefork_device_type: str) -> Iterator[torch.device]:
    # `parametrize("device", ..., indirect=True)` names the device itself.
    chosen = _devices.choose_device(getattr(request, "param", _tunefork_device_type)).value
    for marker in request.node.iter_markers("needs"):
        for name in marker.args:
            if reason := chosen.lacks(_devices.Capability(name)):
                pytest.skip(f"{chosen.torch} has no {name}: {reason}")
    yield chosen.torch
    chosen.empty_cache()
