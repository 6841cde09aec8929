"""The simulator's contract. torch fixes its accelerator on import, so the checks run in child processes."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import warm

CHECKS = Path(__file__).parents[2] / "simulator" / "checks"


@contextmanager
def started(*arguments, python=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("TORCH_SIM", "SIM_"))}
    command = [python or warm.python(), *map(str, arguments)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=inherited | variables, **output) as child:
        try:
            yield child
        finally:
            child.kill()


def expect(child, status=0):
    output, _ = child.communicate(timeout=240)
    assert child.returncode == status, output
    return output


def test_it_is_inert_unless_asked_for():
    script = "import sys, torch; print([name for name in sys.modules if name.startswith('torch_sim')])"
    with started("-c", script, python=sys.executable) as child:
        assert expect(child).strip() == "['torch_sim']"


def test_it_behaves_like_a_device_and_has_faults_on_request():
    with started(
        "-m",
        "pytest",
        "-q",
        CHECKS / "behaviour.py",
        CHECKS / "faults.py",
        TORCH_SIM="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    ) as child:
        expect(child)


def test_it_can_be_an_npu_that_lacks_features():
    lacks = "bf16,float64,free_memory,accelerator_memory,events"
    variables = {"TORCH_SIM_LACKS": lacks, "TORCH_SIM_FAULTS": "saturate", "TORCH_SIM_MEMORY": "4096"}
    with started(CHECKS / "variant.py", TORCH_SIM="npu", **variables) as child:
        expect(child)


def test_an_unknown_word_is_an_error():
    with started("-c", "import torch", python=sys.executable, TORCH_SIM="sim", TORCH_SIM_LACKS="bf16,wheels") as child:
        assert "TORCH_SIM_LACKS has unknown words: wheels" in expect(child, status=1)


def test_a_product_can_abort():
    script = "import torch; x = torch.eye(2).sim(); print(x @ x, flush=True); x.bfloat16() @ x.bfloat16()"
    with started("-c", script, TORCH_SIM="sim", TORCH_SIM_FAULTS="matmul_abort") as child:
        assert "sim:0" in expect(child, status=-signal.SIGABRT)


def test_the_mask_orders_devices_and_an_event_can_hang():
    script = (
        "import torch; event = torch.Event('sim', enable_timing=True); event.record();"
        "print(*map(torch.sim.physical_index, range(torch.accelerator.device_count())), flush=True);"
        "event.elapsed_time(event)"
    )
    variables = {"TORCH_SIM_DEVICES": "6", "SIM_VISIBLE_DEVICES": "5,0,6,1", "TORCH_SIM_FAULTS": "event_hang"}
    with started("-c", script, TORCH_SIM="sim", **variables) as child:
        assert child.stdout.readline() == "5 0\n"
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(timeout=1.5)


def test_two_ranks_train_with_ddp_and_fsdp(tmp_path):
    with ExitStack() as stack:
        ranks = [started(CHECKS / "ranks.py", rank, tmp_path / "store", TORCH_SIM="sim") for rank in range(2)]
        for child in [stack.enter_context(rank) for rank in ranks]:
            expect(child)
