"""One step of the real loop on a policy whose losses can be added up by hand."""

from unittest.mock import MagicMock

import torch
from oracles import sequence

from tunefork._budget import Budget
from tunefork._config import TrainSettings
from tunefork._devices import Cpu, Precision
from tunefork._loop import Loop
from tunefork._objectives.sft import Sft
from tunefork._optimizer import Optimizer
from tunefork._parallel import Ddp, Parallel
from tunefork._passes import Passes
from tunefork._ranks import join_ranks
from tunefork._schedule import Schedule
from tunefork._sequences import Example


class TableOfLosses(torch.nn.Module):
    """The loss at a target is that token's id, times one weight."""

    fast_paths = frozenset()

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, sequences, temperature=1):
        return -self.weight * torch.cat([torch.tensor(each.ids[each.trained]) for each in sequences])

    def regime(self, length):
        return None


def train_table_of_losses():
    """The loss and gradient norm of one target of loss 4 and three of loss 1, in two passes or on two ranks."""
    data = [Example(0, (sequence([9, 4]),)), Example(1, (sequence([8, 1, 1, 1]),))]
    settings, policy, device, lines = TrainSettings(model="m", data="d"), TableOfLosses(), Cpu(), []
    with join_ranks(device) as ranks:
        parallel = Ddp(policy, ranks, torch.float32) if ranks.size > 1 else Parallel(policy, ranks)
        Loop(
            device=device,
            passes=Passes(parallel, Budget(policy, ranks, 1), MagicMock(read=dict)),
            objective=Sft(settings),
            scout=None,
            optimizer=Optimizer({"weight": policy.weight}, settings, device, Precision("fp32")),
            schedule=Schedule(settings, 2),
            data=data,
            evaluate=None,
            keeper=MagicMock(),
            log=lines.append,
        ).run()
    (line,) = lines
    return line["loss"], line["grad_norm"]
