"""`devices`: the hardware, and what each device can do."""

from typing import Any

from tunefork._core.terminal import printable, show, stdout


def devices() -> dict[str, Any]:
    """Each device with its capabilities, and any accelerator that torch cannot use: what `--json` prints."""
    from tunefork._checks.doctor import describe_devices

    return describe_devices()


def main(as_json: bool) -> int:
    """List the hardware, and what each device can do."""
    show(devices(), as_json, print_devices)
    return 0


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
