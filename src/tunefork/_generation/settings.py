"""The settings of sampling and of rewards, which several methods and `eval` share."""

from collections import Counter
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from tunefork._config import TrainSettings, flag
from tunefork._config.rewards import BUILT_IN_USAGE, RewardNames
from tunefork._config.types import AbsolutePath, as_list, comma_separated, plain_if_single

_HOTTEST_IN_VLLM = 2


class LagSettings(TrainSettings):
    """Overlapping rollouts"""

    rollout_lag: int = Field(0, ge=0, le=1)
    """With 1, a rollout is drawn before the update on the one before it. Tools, rewards and --sampler then work during
    that update."""

    @property
    def lags_rollouts(self) -> bool:
        return self.rollout_lag > 0

    @property
    def spare_batches(self) -> int:
        """The most batches that a step may draw beyond its own."""
        return 0


class RolloutSettings(TrainSettings):
    """Sampling and rewards"""

    reward: RewardNames = Field(
        description=f"What scores a completion; one or more of {BUILT_IN_USAGE}, FILE.py:FUNCTION and a reward model."
    )
    reward_weights: Annotated[list[float] | None, BeforeValidator(comma_separated)] = None
    """What each reward is multiplied by, as in 1,0.5. Default: 1 each."""
    reward_timeout: float | None = Field(None, gt=0, le=86400)
    """Seconds after which a reward function from a file is ended, and the run saves and stops. Default: no limit."""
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
    mask_cut_off: bool = False
    """Leave completions that were cut off out of the loss. They still count in the metrics, and in GRPO's baseline."""

    @property
    def steps_per_batch(self) -> int:
        return self.updates_per_rollout

    @property
    def new_tokens(self) -> int:
        return self.max_new_tokens

    @property
    def completions_per_prompt(self) -> int:
        return self.group_size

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


def _plain_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected a URL, as in http://localhost:8000")
    if parts.username or parts.password:
        raise ValueError("config.yaml would keep the URL's password: give the server's key in VLLM_API_KEY")
    return url.rstrip("/").removesuffix("/v1")


def _each_once(urls: list[str]) -> list[str]:
    if twice := [url for url, count in Counter(map(str.lower, urls)).items() if count > 1]:
        raise ValueError(f"{twice[0]} is given twice")
    return urls


ServerUrls = Annotated[
    list[Annotated[str, AfterValidator(_plain_url)]],
    Field(min_length=1),
    BeforeValidator(as_list),
    AfterValidator(_each_once),
    PlainSerializer(plain_if_single),
]


class ServerSettings(LagSettings):
    """Sampling on vLLM servers"""

    sampler: ServerUrls | None = None
    """The URLs of vLLM servers that draw the rollouts, as in http://localhost:8000. Default: this process does."""
    sampler_folder: AbsolutePath | None = None
    """Where weights are put for the servers, which must see it under the same path. Default: a temporary folder."""
    sampler_timeout: float = Field(600, gt=0, le=86400)
    """A request is tried again after half of these seconds. With no answer in all of them, the run saves and stops."""

    @property
    def is_off_policy(self) -> bool:
        """Whether another engine or older weights draw the rollouts, so that the loss needs importance weights."""
        return bool(self.sampler or self.rollout_lag)

    @model_validator(mode="after")
    def _suits_the_servers(self) -> Self:
        for name in () if self.sampler else ("sampler_folder", "sampler_timeout"):
            if getattr(self, name) != ServerSettings.model_fields[name].default:
                raise ValueError(f"{flag(name)} needs --sampler URL")
        if self.sampler and getattr(self, "temperature", 1) > _HOTTEST_IN_VLLM:
            raise ValueError(
                f"vLLM takes a --temperature of at most {_HOTTEST_IN_VLLM}: lower it, or leave out --sampler"
            )
        return self
