"""One of two ranks: `python ranks.py RANK STORE_FILE`. DDP and FSDP2 give the gradients of one process."""

import sys
from copy import deepcopy

import torch
import torch_sim
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

rank = int(sys.argv[1])
torch.accelerator.set_device_index(rank)
device = torch.device("sim", rank)
backend = distributed.get_default_backend_for_device(device)
distributed.init_process_group(backend, init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)


def reduced(**options):
    x = torch.tensor([rank + 1.0], device=device)
    distributed.all_reduce(x, **options)
    return x.item()


assert [reduced(), reduced(op=distributed.ReduceOp.MAX), reduced(op=distributed.ReduceOp.MIN)] == [3, 2, 1]
assert reduced(group=distributed.new_subgroups(1)[0]) == rank + 1
with torch_sim.faults("wrong_sum"):
    assert reduced() != 3
gathered = [None, None]
distributed.all_gather_object(gathered, rank)
assert gathered == [0, 1]
distributed.barrier()

torch.manual_seed(0)
original = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
inputs = torch.randn(2, 6, 4)
expected = torch.autograd.grad(original(inputs).square().sum(), list(original.parameters()))


def backward(model):
    model(inputs[rank].to(device)).square().sum().backward()
    return [weight.grad for weight in model.parameters()]


def summed(state, bucket):
    return distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


replicated = nn.parallel.DistributedDataParallel(deepcopy(original).to(device), device_ids=[rank])
replicated.register_comm_hook(None, summed)
for _ in range(2):  # The second pass rebuilds the buckets.
    replicated.zero_grad()
    torch.testing.assert_close(backward(replicated), expected, check_device=False)

for shape, offload in (((2,), OffloadPolicy()), ((2, 1), OffloadPolicy()), ((1, 2), CPUOffloadPolicy())):
    mesh = init_device_mesh("sim", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    sharded = deepcopy(original).to(device)
    for module in (sharded[0], sharded):
        fully_shard(module, mesh=mesh, offload_policy=offload)
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    whole = [gradient.to(device).full_tensor() for gradient in backward(sharded)]
    torch.testing.assert_close(whole, expected, check_device=False)

distributed.destroy_process_group()
