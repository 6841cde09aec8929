"""The process in which probes run. It reads one request from stdin, and announces each probe and its result."""

import json
import sys
from dataclasses import asdict
from importlib import import_module
from typing import Any

import torch

from tunefork._checks.probes.catalogue import STEP_PROBES, run_probe
from tunefork._checks.supervisor import MARK, Subject, Task
from tunefork._devices import Device, choose_device
from tunefork._kernels.candidates import Widths


def main() -> None:
    request = json.load(sys.stdin)
    subject = Subject(**{**request["subject"], "widths": Widths(**request["subject"]["widths"])})
    device = choose_device(subject.device).value
    with device.in_use():
        for task in map(Task._make, request["tasks"]):
            _get_ready(task, device)
            _send({"begins": task})
            _send(asdict(run_probe(task, device, subject)))


def _get_ready(task: Task, device: Device) -> None:
    """What fails or takes long here is not the probe's doing. An earlier one may have lost the device, say."""
    torch.zeros(1).to(device.torch).cpu()
    if task.name in STEP_PROBES:
        import_module("tunefork._checks.probes.steps")


def _send(message: dict[str, Any]) -> None:
    print(f"\n{MARK}{json.dumps(message)}", flush=True)


if __name__ == "__main__":
    main()
