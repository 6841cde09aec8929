"""Answers worked out without tunefork's code, and what "equal" means beside them."""

import signal
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tunefork import RunStoppedError
from tunefork._core.sequences import TokenSequence


def sequence(ids, first_target=1):
    return TokenSequence(np.array(ids, dtype=np.int32), np.arange(len(ids)) >= first_target)


def eager_logprobs(model, ids, trained):
    """One record alone through the model's own forward."""
    ids = torch.tensor(np.array(ids), dtype=torch.long)
    logprobs = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return logprobs[torch.arange(len(ids) - 1), ids[1:]][torch.tensor(np.array(trained)[1:])]


def relative_gap(found, expected):
    return float((found.detach().cpu() - expected.detach()).norm() / expected.detach().norm())


def flat(tensors):
    return torch.cat([tensors[name].detach().cpu().flatten() for name in sorted(tensors)])


def saved_weights(run):
    weights = {name: each for file in run.model_path.glob("*.safetensors") for name, each in load_file(file).items()}
    assert weights
    return weights


def column(run, key, split="train"):
    return [line[key] for line in run.metrics if line["split"] == split]


def assert_same_training(run, other, start, abs=0):
    """Losses within 1e-5, and a weight gap under 1e-3 of the update from `start`. `abs` is for a loss near 0."""
    assert column(run, "loss") == pytest.approx(column(other, "loss"), rel=1e-5, abs=abs)
    assert column(run, "grad_norm") == pytest.approx(column(other, "grad_norm"), rel=1e-4)
    origin = flat(start)
    assert relative_gap(flat(saved_weights(run)) - origin, flat(saved_weights(other)) - origin) < 1e-3


@contextmanager
def stopping_after(last, number=signal.SIGTERM, is_signalled=True):
    """Sends this process a signal during step `last`, and expects the run to stop. With None it does nothing."""
    from tunefork._training.loop import Loop  # It needs transformers, and the scripts that check kernels do not.

    step = Loop._step

    def signalled_step(loop, current):
        if current == last and is_signalled:
            signal.raise_signal(number)
        return step(loop, current)

    with patch.object(Loop, "_step", signalled_step), pytest.raises(RunStoppedError) if last else nullcontext() as stop:
        yield stop
