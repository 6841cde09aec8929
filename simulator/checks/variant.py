"""The device named `npu`, with every feature taken away and a fault from the environment."""

import os

import pytest
import torch
import torch_sim

torch.manual_seed(0)
# This script ends just after a backward pass. A thread of autograd's that is still freeing it would abort the exit.
torch.autograd.set_multithreading_enabled(False)
for mask, count in (("", 0), ("1,0", 0), ("0,0", 0), ("0, 1", 1), ("0,1,9", 2), ("1,3", 2)):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = mask
    assert torch.accelerator.device_count() == count, mask
x = torch.ones(4, 4, device="npu:1", requires_grad=True)
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
assert [torch_sim.physical_index(index) for index in range(torch.npu.device_count())] == [1, 3]

assert torch.npu.max_memory_allocated(1) == 64
assert torch.npu.get_device_properties(1).total_memory == 4096
assert not torch.npu.is_bf16_supported()
assert torch.distributed.get_default_backend_for_device("npu") == "hccl"
(x @ x + x).sum().backward()
assert (x.half() * 1e4 * 1e4).isfinite().all()

for lacking in (
    x.double,
    lambda: x.bfloat16() @ x.bfloat16(),
    torch.npu.mem_get_info,
    torch.accelerator.get_memory_info,
    torch.accelerator.max_memory_allocated,
    torch.accelerator.empty_cache,
    torch.Event("npu").record,
):
    with pytest.raises(RuntimeError):
        lacking()
