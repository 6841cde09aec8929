"""Running many jobs on several ranks, which are started once."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import warm

import tunefork


def run_on_ranks(size, device_type, jobs, folder, hash_apart=False, script="ranks_job.py"):
    """Gives each job's run, and what each rank reported. A job with `run` resumes it.

    With `hash_apart` the last rank is a new interpreter, so that its sets of strings have an order of their own.
    """
    if device_type != "cpu" and torch.accelerator.device_count() < size:
        pytest.skip(f"it needs {size} devices")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [Path(__file__).with_name(script), device_type, json.dumps(jobs, default=os.fspath), folder]
    meeting = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    pythons = [*[warm.python()] * (size - 1), sys.executable if hash_apart else warm.python()]
    ranks = [
        subprocess.Popen([python, *arguments], env={**meeting, "RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank, python in enumerate(pythons)
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    runs = {name: tunefork.Run(job.get("run") or job["out"]) for name, job in jobs.items()}
    return runs, [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(size)]
