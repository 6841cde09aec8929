"""The table of training methods. Each entry becomes a command. Importing this loads no torch."""

from dataclasses import dataclass

from tunefork._config import TrainSettings
from tunefork._config.adapters import why_incompatible
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Takes
from tunefork._objectives.distill.settings import DistillSettings
from tunefork._objectives.dpo.settings import DpoSettings
from tunefork._objectives.grpo.settings import GrpoSettings
from tunefork._objectives.kto.settings import KtoSettings
from tunefork._objectives.ppo.settings import PpoSettings
from tunefork._objectives.reward.settings import RewardSettings
from tunefork._objectives.sft.settings import SftSettings


@dataclass(frozen=True)
class Method:
    summary: str
    # Their `build_objective` gives the method's `Objective`.
    settings: type[TrainSettings]
    takes: Takes

    def takes_under(self, settings: TrainSettings) -> Takes:
        """A method that samples needs only the prompts."""
        return "prompts" if settings.new_tokens else self.takes


METHODS = {
    "sft": Method("Fine-tune a model on example replies.", SftSettings, "replies"),
    "dpo": Method("Tune a model on pairs of a chosen and a rejected reply.", DpoSettings, "pairs"),
    "kto": Method("Tune a model on replies labelled good or bad.", KtoSettings, "labels"),
    "reward": Method("Train a model to score replies, from pairs.", RewardSettings, "whole_pairs"),
    "grpo": Method("Reinforce the better rewarded of a model's own replies to each prompt.", GrpoSettings, "prompts"),
    "ppo": Method("Reinforce a model's own replies against a value head.", PpoSettings, "prompts"),
    "distill": Method("Teach a model the distribution of another.", DistillSettings, "replies"),
}


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise RefusedError(f"Unknown method {name!r}: this tunefork has {', '.join(METHODS)}.")
    return METHODS[name]


def training_options() -> list[str]:
    """The settings of all methods. A run's config.yaml also serves a command that takes only some of them."""
    return [name for method in METHODS.values() for name in method.settings.model_fields]


def refuse_incompatible(method: str, settings: TrainSettings) -> None:
    if settings.eval_metric and METHODS[method].takes == "whole_pairs":
        raise RefusedError(f"--eval-metric scores generated replies, and {method} trains a model that writes none.")
    if settings.tools and method == "ppo":
        raise RefusedError("ppo does not run episodes with --tools. Use grpo.")
    if settings.lora_dropout and settings.new_tokens:
        raise RefusedError(
            f"With lora_dropout, {method} would train another model than the one that sampled. Set it to 0."
        )
    if reason := why_incompatible(method, settings.adapter, settings.quantize, settings.parallel):
        raise RefusedError(reason)
