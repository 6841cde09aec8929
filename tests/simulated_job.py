"""Runs `tunefork sft` once for each list of flags on the command line, and prints what the simulator counted."""

import json
import sys
from contextlib import redirect_stdout

import torch

from tunefork._cli import main
from tunefork._training.loop import Loop

simulator = torch.get_device_module(torch.accelerator.current_accelerator())
run, counted = Loop.run, {}


def counted_run(loop, steps_done):
    before = simulator.operator_calls(), simulator.float64_operations()
    last_step = run(loop, steps_done)
    counted.update(operators=simulator.operator_calls() - before[0], float64=simulator.float64_operations() - before[1])
    return last_step


Loop.run = counted_run
for flags in json.loads(sys.argv[1]):
    counted.clear()
    with redirect_stdout(sys.stderr):
        status = main(["sft", *flags])
    print(json.dumps({"status": status, **counted}))
