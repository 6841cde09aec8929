"""One step of the real loop on a policy whose losses can be added up by hand."""

from unittest.mock import MagicMock

import torch
from oracles import sequence

from tunefork._config import TrainSettings
from tunefork._core.sequences import Example
from tunefork._devices import Cpu, Precision
from tunefork._distributed.groups import RankGroup
from tunefork._distributed.parallel import Ddp, Parallel
from tunefork._distributed.ranks import join_ranks
from tunefork._models.policy import Policy
from tunefork._objectives.sft import Sft
from tunefork._training.loop import Loop
from tunefork._training.micro_batching import MicroBatchRunner, TokenBudget
from tunefork._training.optimizer import Optimizer
from tunefork._training.schedule import Schedule
from tunefork._training.step_context import PolicyStepContext


class TableOfLosses(torch.nn.Module):
    """The loss at a target is that token's id, times one weight."""

    context = RankGroup()
    fast_paths = frozenset()
    device = Cpu()
    patches = MagicMock()
    training_targets = Policy.training_targets

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, sequences, temperature=1):
        return -self.weight * torch.cat([torch.tensor(each.ids[each.trained]) for each in sequences])

    def rope_regime(self, length):
        return None


def train_table_of_losses():
    """The loss and gradient norm of one target of loss 4 and three of loss 1, in two micro-batches or on two ranks."""
    data = [Example(0, (sequence([9, 4]),)), Example(1, (sequence([8, 1, 1, 1]),))]
    settings, policy, device, lines = TrainSettings(model="m", data="d"), TableOfLosses(), Cpu(), []
    with join_ranks(device) as ranks:
        parallel = Ddp(policy, ranks, torch.float32) if ranks.size > 1 else Parallel(policy, ranks)
        runner = MicroBatchRunner(parallel, TokenBudget(policy, ranks, 1), MagicMock(read=dict))
        Loop(
            runner=runner,
            objective=Sft(settings),
            context=PolicyStepContext(runner),
            optimizer=Optimizer({"weight": policy.weight}, settings, device, Precision("fp32")),
            schedule=Schedule(settings, 2),
            data=data,
            eval_data=None,
            checkpoint_manager=MagicMock(is_out_of_patience=False),
            log=lines.append,
        ).run()
    (line,) = lines
    return line["loss"], line["grad_norm"]
