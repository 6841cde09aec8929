"""One of several ranks. It trains each job in a JSON list, since starting the ranks takes longer than a job does."""

import gc
import json
import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from oracles import stopping_after
from table_of_losses import train_table_of_losses

import tunefork
from tunefork._devices import Cpu, choose_device
from tunefork._distributed.ranks import local_part
from tunefork._job import building
from tunefork._models import loading
from tunefork._models.structure import decoder_layers

rank, device_type, jobs, report = int(os.environ["RANK"]), sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
read, load_sharded, reads, frozen_shares = loading.ModelFiles._read, building._load_sharded, {}, {}


def noting_layers(files, is_wanted):
    wanted = [n for n in range(8) if is_wanted and is_wanted(f"model.layers.{n}.input_layernorm.weight")]
    model = read(files, is_wanted)
    reads.setdefault(name, []).extend(n for n in wanted if n < len(decoder_layers(model)))
    return model


def noting_share(*arguments):
    policy, parallel = load_sharded(*arguments)
    weights = [weight for layer in policy.layers for weight in layer.parameters()]
    whole = sum(math.prod(parallel.part_of(each).whole_shape) for each in weights)
    frozen_shares[name] = sum(local_part(each).numel() for each in weights) / whole
    return policy, parallel


loading.ModelFiles._read, building._load_sharded = noting_layers, noting_share

device = choose_device(device_type, rank).value
with device.in_use():
    dist.init_process_group(device.collective_backend)
    for name, job in jobs.items():  # noqa: B007 (the reader above uses it)
        if isinstance(job.get("model"), list):  # As if each rank had a host of its own.
            job["model"] = job["model"][rank]
        if free := job.pop("free", None):
            Cpu.free_memory = lambda _, free=free: free
        if job.pop("measures_peak", False):
            gc.collect()  # The models of the job before.
            torch.get_device_module(device_type).reset_peak_memory_stats()
        with stopping_after(job.pop("stop_after", None), is_signalled=rank == dist.get_world_size() - 1):
            if "run" in job:
                tunefork.resume(**job)
            else:
                getattr(tunefork, job.pop("method", "sft"))(**job)
    table = train_table_of_losses() if device_type == "cpu" else None
    found = {"read_layers": reads, "frozen_shares": frozen_shares, "table": table}
    (report / f"rank-{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
