"""A policy of fake tensors as rank 0 of a mesh holds it, by the run's own FSDP on torch's fake process group."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from tunefork._core.errors import RefusedError
from tunefork._core.private_api import fake_ranks
from tunefork._distributed.fsdp import Fsdp
from tunefork._distributed.groups import RankGroup
from tunefork._distributed.mesh import Mesh
from tunefork._distributed.ranks import Ranks
from tunefork._kernels.experts import Routing
from tunefork._models.expert_parallel import ExpertShare, keep_own_experts, share_of
from tunefork._models.nf4 import nf4_weights
from tunefork._models.policy import Policy


class _BalancedShare(ExpertShare):
    """The router's choices are values, which a trace lacks. It gives every expert as many rows."""

    def _row_counts(self, routing: Routing) -> np.ndarray:
        ranks, experts = self.group.size, self.group.size * self.count
        sent = np.diff(np.arange(experts + 1) * len(routing.tokens) // experts).reshape(ranks, self.count)
        return np.stack([sent, np.tile(sent[self.group.index], (ranks, 1))])


@contextmanager
def sharded_over(mesh: Mesh, policy: Policy, reduce_dtype: torch.dtype) -> Iterator[None]:
    """The policy is of no use afterwards."""
    if not torch.distributed.is_available():
        raise RefusedError("This build of torch has no torch.distributed, so it cannot plan for FSDP.")
    for packed in nf4_weights(policy):
        packed.make_shardable()
    with fake_ranks(mesh.ranks):
        dtypes = policy.precision.dtype, reduce_dtype
        # Where the shards wait does not change what a pass holds, so none is offloaded.
        parallel = Fsdp(policy, Ranks(size=mesh.ranks), mesh, policy.device, policy.layers, _own, False, *dtypes)
        policy.context = parallel.context
        yield


def _own(module: nn.Module, group: RankGroup) -> list[nn.Parameter]:
    kept = keep_own_experts(module, group) if group.size > 1 else []
    for each in module.modules():
        if share := share_of(each):
            vars(each)["share"] = _BalancedShare(share.group, share.count)
    return kept
