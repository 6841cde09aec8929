"""What a method that samples needs beside its policy: a sampler, and the rewards."""

from functools import partial

from tunefork._jobs.inputs import Inputs
from tunefork._methods.reinforcement import RolloutSettings
from tunefork._models.policy import Policy
from tunefork._models.source import ModelSource
from tunefork._parallel import Parallel
from tunefork._rewards import Rewards
from tunefork._sampling import Sampler
from tunefork._scout import Rollouts
from tunefork._sequences import Completion


def make_rollouts(
    policy: Policy, parallel: Parallel, rewards: Rewards, settings: RolloutSettings, inputs: Inputs
) -> Rollouts:
    """With `rewards` whose models are loaded."""
    stop_ids = {*inputs.source.stop_ids, *inputs.dataset.stop_ids}
    sampler = Sampler(policy, parallel, stop_ids, settings.max_new_tokens, settings.temperature)
    return Rollouts(sampler, rewards, settings.seed, settings.group_size, partial(_text_of, inputs.source))


def _text_of(source: ModelSource, completion: Completion) -> str:
    ids = completion.ids[:-1] if completion.has_stopped else completion.ids
    return source.tokenizer.decode(ids.tolist(), skip_special_tokens=True)
