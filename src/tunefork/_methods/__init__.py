"""The training methods, each with its settings. This needs no torch, so an objective is only named."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Self

from tunefork._config import TrainSettings
from tunefork._methods.preference import DpoSettings, KtoSettings, RewardSettings
from tunefork._methods.reinforcement import GrpoSettings, PpoSettings
from tunefork._sequences import Takes


@dataclass(frozen=True)
class Method:
    summary: str
    settings: type[TrainSettings]
    takes: Takes
    # As `pkgutil.resolve_name` takes it.
    objective: str

    @classmethod
    def in_one_file(cls, summary: str, takes: Takes, module: str) -> Self:
        """The module has a class `Settings` and a function `build(settings)`, and imports torch only within that."""
        return cls(summary, resolve_name(f"{module}:Settings"), takes, f"{module}:build")


METHODS = {
    "sft": Method("Fine-tune a model on example replies.", TrainSettings, "replies", "tunefork._objectives.sft:Sft"),
    "dpo": Method(
        "Tune a model on pairs of a chosen and a rejected reply.", DpoSettings, "pairs", "tunefork._objectives.dpo:Dpo"
    ),
    "kto": Method(
        "Tune a model on replies labelled good or bad.", KtoSettings, "labels", "tunefork._objectives.kto:Kto"
    ),
    "reward": Method(
        "Train a model to score replies, from pairs.",
        RewardSettings,
        "whole_pairs",
        "tunefork._objectives.reward:Reward",
    ),
    "grpo": Method(
        "Reinforce the better rewarded of a model's own replies to each prompt.",
        GrpoSettings,
        "prompts",
        "tunefork._objectives.grpo:Grpo",
    ),
    "ppo": Method(
        "Reinforce a model's own replies against a value head.", PpoSettings, "prompts", "tunefork._objectives.ppo:Ppo"
    ),
}
