"""The settings of the methods that learn from the model's own replies."""

import os
import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator, model_validator

from tunefork._config import TrainSettings, flag
from tunefork._setting_types import as_list, comma_separated, plain_if_single

BUILT_IN_REWARDS = ("number", "exact", "pattern")
FUNCTION_IN_FILE = re.compile(r"(?P<file>.+\.py):(?P<function>[^/\\]+)")
# Begins the name of a function that only the process which was given it can call.
IN_THIS_PROCESS = "python:"


def _absolute_reward(given: object) -> object:
    if not isinstance(given, str | os.PathLike):
        return given
    name = os.fspath(given)
    if not name or name.partition(":")[0] in BUILT_IN_REWARDS or name.startswith(IN_THIS_PROCESS):
        return name
    if match := FUNCTION_IN_FILE.fullmatch(name):
        return f"{Path(match['file']).expanduser().absolute()}:{match['function']}"
    path = Path(name).expanduser().absolute()
    return str(path) if path.exists() else name


RewardNames = Annotated[
    list[Annotated[str, Field(min_length=1), BeforeValidator(_absolute_reward)]],
    Field(min_length=1),
    BeforeValidator(as_list),
    PlainSerializer(plain_if_single),
]


class RolloutSettings(TrainSettings):
    """Sampling and rewards"""

    reward: RewardNames
    """What scores a completion; one or more of number, exact, pattern:REGEX, FILE.py:FUNCTION and a reward model."""
    reward_weights: Annotated[list[float] | None, BeforeValidator(comma_separated)] = None
    """What each reward is multiplied by, as in 1,0.5. Default: 1 each."""
    group_size: int = Field(8, ge=1)
    """Completions for each prompt."""
    max_new_tokens: int = Field(256, ge=1)
    """A completion is cut off after this many tokens."""
    temperature: float = Field(1, gt=0)
    """Logits are divided by this, in sampling and in training alike."""
    updates_per_rollout: int = Field(1, ge=1)
    """Steps that learn from the same completions."""
    clip: float = Field(0.2, gt=0, lt=1)
    """A probability is not pushed further than this share from what it was at sampling."""

    @property
    def steps_per_batch(self) -> int:
        return self.updates_per_rollout

    @property
    def new_tokens(self) -> int:
        return self.max_new_tokens

    @model_validator(mode="after")
    def _weights_suit_the_rewards(self) -> Self:
        weights = self.reward_weights
        if weights is not None and len(weights) != len(self.reward):
            raise ValueError(
                f"--reward-weights needs one number for each --reward: {len(self.reward)}, not {len(weights)}"
            )
        if weights is not None and not any(weights):
            raise ValueError("--reward-weights are all 0, which leaves nothing to learn from")
        return self


class GrpoSettings(RolloutSettings):
    """GRPO"""

    default_lrs: ClassVar[tuple[float, float]] = 2e-5, 2e-6

    loss: Literal["grpo", "dr_grpo", "dapo"] = "dapo"
    """What divides a token's loss: its completion's length, --max-new-tokens, or the step's mean length."""
    advantage: Literal["normalised", "centred", "leave_one_out"] = "normalised"
    """A reward less its group's mean, over the group's spread; not divided; or less the mean of the others (RLOO)."""
    ratio: Literal["token", "sequence"] = "token"
    """Clip each token's ratio, or their geometric mean over a completion (GSPO)."""
    clip_high: float | None = Field(None, gt=0)
    """Another bound for probabilities that rise, as in 0.28. Default: --clip."""
    beta: float = Field(0, ge=0)
    """Weight of the KL divergence from the starting model. With 0, that model is never run."""

    @field_validator("group_size")
    @classmethod
    def _completions_can_be_compared(cls, size: int) -> int:
        if size < 2:
            raise ValueError("a completion is compared with the others of its group, so give 2 or more, or use ppo")
        return size

    @model_validator(mode="after")
    def _ratios_can_move(self) -> Self:
        for name in ("clip", "clip_high", "ratio"):
            if self.updates_per_rollout == 1 and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"{flag(name)} changes nothing with one update for each rollout, where every ratio is 1: "
                    "leave it out, or give --updates-per-rollout 2 or more"
                )
        return self


class PpoSettings(RolloutSettings):
    """PPO"""

    default_lrs: ClassVar[tuple[float, float]] = 3e-5, 3e-6

    group_size: int = Field(1, ge=1)
    """Completions for each prompt."""
    updates_per_rollout: int = Field(4, ge=1)
    """Steps that learn from the same completions."""
    beta: float = Field(0.05, ge=0)
    """Each token's reward loses this times its log-ratio to the starting model. With 0, that model is never run."""
    value_clip: float = Field(0.2, gt=0)
    """A value is not pushed further than this from what it was at sampling."""
    value_weight: float = Field(0.1, gt=0)
    """Weight of the value loss beside the policy loss."""
    gamma: float = Field(1, gt=0, le=1)
    """A reward is discounted by this for each token before it."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """With 0 an advantage trusts the next value; with 1, only the rewards that followed."""
