"""The table of training methods. Each entry becomes a command. Importing this loads no torch."""

from tunefork._config import ADAPTERS, TrainSettings
from tunefork._config.adapters import why_incompatible
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import OutputKind
from tunefork._objectives import classify, distill, dpo, embed, grpo, kto, ppo, rerank, reward, sft
from tunefork._objectives.base import Method

METHODS = {
    "sft": sft.METHOD,
    "dpo": dpo.METHOD,
    "kto": kto.METHOD,
    "reward": reward.METHOD,
    "grpo": grpo.METHOD,
    "ppo": ppo.METHOD,
    "distill": distill.METHOD,
    "classify": classify.METHOD,
    "embed": embed.METHOD,
    "rerank": rerank.METHOD,
}


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise RefusedError(f"Unknown method {name!r}: this tunefork has {', '.join(METHODS)}.")
    return METHODS[name]


def training_options() -> list[str]:
    """The settings of all methods. A run's config.yaml also serves a command that takes only some of them."""
    return [name for method in METHODS.values() for name in method.settings.model_fields]


def refuse_incompatible(name: str, settings: TrainSettings) -> None:
    method = METHODS[name]
    if settings.eval_metric and method.head is OutputKind.SCORE:
        raise RefusedError(f"--eval-metric scores generated replies, and {name} trains a model that writes none.")
    if settings.tool_functions and not method.runs_tools:
        raise RefusedError(f"{name} does not run episodes with --tools. Use grpo.")
    if settings.lora_dropout and settings.new_tokens:
        raise RefusedError(
            f"With lora_dropout, {name} would train another model than the one that sampled. Set it to 0."
        )
    if ADAPTERS[settings.adapter].has_own_loss and not method.allows_adapter_loss:
        raise RefusedError(
            f"--adapter {settings.adapter} brings its own loss, so it cannot train by {name}. "
            "Use sft, or another adapter."
        )
    if reason := why_incompatible(settings.adapter, settings.quantize, settings.uses_fsdp):
        raise RefusedError(reason)
