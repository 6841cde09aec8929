"""One of several ranks that save in the background, however small the model. A job's `fault` strikes one rank."""

import json
import os
import resource
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist
from oracles import stopping_after

import tunefork
from tunefork._devices import choose_device
from tunefork._training import checkpoint_writer
from tunefork._training.checkpoints import Checkpoint

rank, device_type, jobs, report = int(os.environ["RANK"]), sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
checkpoint_writer.SMALLEST_IN_BACKGROUND = 0


def strike(faults, stack):
    if faults.get("full disk") == rank:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
    if faults.get("no folder") == rank:
        access = os.access
        stack.enter_context(patch("os.access", lambda path, *a: ".partial-" not in str(path) and access(path, *a)))
        stack.enter_context(patch.object(Checkpoint, "read", side_effect=AssertionError))


device, errors = choose_device(device_type, rank).value, {}
with device.in_use():
    dist.init_process_group(device.collective_backend)
    for name, job in jobs.items():
        with ExitStack() as stack:
            strike(job.pop("faults", {}), stack)
            stack.enter_context(stopping_after(job.pop("stop_after", None), is_signalled=not rank))
            try:
                (tunefork.resume if "run" in job else tunefork.sft)(**job)
            except tunefork.RunFailedError as error:
                errors[name] = str(error)
        dist.barrier()
    (report / f"rank-{rank}.json").write_text(json.dumps(errors))
    dist.destroy_process_group()
