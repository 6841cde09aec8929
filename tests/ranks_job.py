"""One of several ranks. It trains each job in a JSON list, since starting the ranks takes longer than a job does."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from oracles import stopping_after
from table_of_losses import train_table_of_losses

import tunefork
from tunefork._devices import choose_device
from tunefork._models import loading

rank, device_type, jobs, report = int(os.environ["RANK"]), sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
read, reads = loading.ModelFiles._read, []
loading.ModelFiles._read = lambda *a: (reads.append(name), read(*a))[1]

device = choose_device(device_type, rank).value
with device.in_use():
    dist.init_process_group(device.collective_backend)
    for name, job in jobs.items():  # noqa: B007 (the reader above uses it)
        with stopping_after(job.pop("stop_after", None), is_signalled=rank == dist.get_world_size() - 1):
            if "run" in job:
                tunefork.resume(**job)
            else:
                getattr(tunefork, job.pop("method", "sft"))(**job)
    table = train_table_of_losses() if device_type == "cpu" else None
    (report / f"rank-{rank}.json").write_text(json.dumps({"read_weights": list(dict.fromkeys(reads)), "table": table}))
    dist.destroy_process_group()
