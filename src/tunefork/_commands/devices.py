"""Listing the hardware."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tunefork._commands.doctor.command import missing_capabilities
from tunefork._core.terminal import printable, stdout
from tunefork._devices import Capability, Cpu, Device, find_accelerators, unusable_accelerators


def describe_devices() -> dict[str, Any]:
    accelerators, cpu = find_accelerators(), Cpu()
    # All are asked before this process opens any: a device in exclusive mode serves only one.
    with ThreadPoolExecutor() as pool:
        missing = list(pool.map(missing_capabilities, accelerators))
    missing.append({capability.value: reason for capability in Capability if (reason := cpu.lacks(capability))})
    return {
        "devices": list(map(_describe, [*accelerators, cpu], missing)),
        "unusable": unusable_accelerators(),
    }


def _describe(device: Device, missing: dict[str, str]) -> dict[str, Any]:
    readings = {
        "driver": device.driver,
        "memory_bytes": device.total_memory(),
        "free_memory_bytes": device.free_memory(),
    }
    return {
        "device": str(device.torch),
        "vendor": device.vendor,
        "name": device.name,
        **{name: value for name, value in readings.items() if value is not None},
        "capabilities": [capability.value for capability in Capability if capability not in missing],
        "missing": missing,
    }


def print_devices(report: dict[str, Any]) -> None:
    for device in report["devices"]:
        memory = f"{device['memory_bytes'] / 1e9:.1f} GB" if "memory_bytes" in device else "memory unknown"
        if "free_memory_bytes" in device:
            memory += f", {device['free_memory_bytes'] / 1e9:.1f} GB free"
        stdout.print(
            printable(f"{device['device']}  {device['name']} (vendor: {device['vendor']})  {memory}"), style="bold"
        )
        stdout.print(f"  has: {', '.join(device['capabilities'])}")
        for capability, reason in device["missing"].items():
            stdout.print(printable(f"  no {capability}: {reason}"))
    for advice in report["unusable"]:
        stdout.print(printable(advice), style="yellow")
