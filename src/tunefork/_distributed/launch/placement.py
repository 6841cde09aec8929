"""A rank's place in its job: as torchrun's variables give it, or as Slurm's imply it."""

import os
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    port: int

    def environment(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }


def torchrun_placement() -> Placement | None:
    variables = os.environ
    if "RANK" not in variables or "WORLD_SIZE" not in variables:
        return None
    local_rank = int(variables.get("LOCAL_RANK", 0))
    return Placement(
        rank=int(variables["RANK"]),
        size=int(variables["WORLD_SIZE"]),
        local_rank=local_rank,
        local_size=int(variables.get("LOCAL_WORLD_SIZE", local_rank + 1)),
        address=variables.get("MASTER_ADDR", "127.0.0.1"),
        port=int(variables.get("MASTER_PORT", 29500)),
    )


def slurm_placement() -> Placement | None:
    variables = os.environ
    # A batch script has SLURM_NTASKS too, though it is one process. Only srun sets a step's variables.
    size = int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1:
        return None
    # Distinct for neighbouring jobs and for the steps of one, and below the ports that the system hands out.
    port = 20000 + (int(variables["SLURM_JOB_ID"]) * 37 + int(variables.get("SLURM_STEP_ID", 0))) % 12000
    return Placement(
        rank=int(variables["SLURM_PROCID"]),
        size=size,
        local_rank=int(variables["SLURM_LOCALID"]),
        local_size=tasks_on_each_host(variables["SLURM_STEP_TASKS_PER_NODE"])[int(variables["SLURM_NODEID"])],
        address=variables.get("MASTER_ADDR") or first_host(variables["SLURM_STEP_NODELIST"]),
        port=int(variables.get("MASTER_PORT") or port),
    )


def first_host(node_list: str) -> str:
    """`gpu[07-09,12],login` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def tasks_on_each_host(counts: str) -> list[int]:
    """`4(x2),3` gives `[4, 4, 3]`."""
    return [int(tasks) for tasks, hosts in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(hosts or 1))]
