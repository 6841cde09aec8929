"""What differs between the training methods, apart from TRL's trainers in `children/trl_trainers.py`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.trl_settings import TrlSettings

DPO_BETA = 0.1
GROUP_SIZE = 8
NEW_TOKENS = 64
# A mean over each completion, then over the completions: TRL's default changes with its generation batch.
GRPO_LOSS = "grpo"
TOOLS = Path(__file__).parents[1] / "examples" / "calculator.py"
EPISODE_TOKENS, MAX_TURNS = 128, 3

# Changes to TRL's settings, each going further than the one before.
Ladder = list[dict[str, Any]]


@dataclass(frozen=True)
class Method:
    rows: int
    batch_size: int
    sequences_per_row: int
    """As `tunefork preview` shows them."""
    flags: list[object]
    """For tunefork."""
    generated: Callable[[int], dict[str, int]]
    """The words in each column of a generated record, for a length in tokens."""
    likely_best: TrlSettings
    ladders: list[Ladder]
    samples: bool = False
    loss_slack: dict[str, float] = field(default_factory=dict)
    """For each precision, an absolute gap between two losses that rounding explains."""
    has_tools: bool = False
    """Then the command is grpo."""

    def trl_settings(self, text: str) -> TrlSettings:
        rungs = [rung for ladder in self.ladders for rung in ladder]
        settings = TrlSettings.parse(text, [vars(self.likely_best), {"checkpointing": True}, *rungs])
        if not settings.is_possible:
            raise ValueError(f"TRL cannot combine {settings}")
        return settings


def _micro_batches(*sizes: int, **others: bool) -> Ladder:
    return [{"micro_batch": size, **others} for size in sizes]


def _if_installed(package: str, switch: str) -> list[Ladder]:
    return [[{switch: True}]] if find_spec(package) else []


# Liger comes last, since it changes transformers' classes for the rest of the search's process.
_FLASH_ATTENTION, _LIGER = _if_installed("flash_attn", "flash_attention"), _if_installed("liger_kernel", "liger")
METHODS = {
    "sft": Method(
        rows=24,
        batch_size=8,
        sequences_per_row=1,
        flags=[],
        generated=lambda length: {"prompt": length // 4, "completion": length},
        likely_best=TrlSettings(1),
        ladders=[
            *_FLASH_ATTENTION,
            _micro_batches(2, 4, 8, grouped=True),
            _micro_batches(2, 4, 8, grouped=False, padding_free=True),
            *_LIGER,
        ],
    ),
    "dpo": Method(
        rows=24,
        batch_size=8,
        sequences_per_row=2,
        flags=["--loss", "sigmoid", "--beta", DPO_BETA],
        generated=lambda length: {"prompt": length // 4, "chosen": length, "rejected": length},
        likely_best=TrlSettings(1),
        # TRL 1.20's DPOTrainer ignores `padding_free`.
        ladders=[*_FLASH_ATTENTION, _micro_batches(2, 4, 8, grouped=True), [{"precompute": True}], *_LIGER],
        # The loss is a small difference of sums of log-probabilities, which run into the hundreds. In bf16,
        # transformers' own forward scatters it by 0.012 on SmolLM2, and fp16 has three more bits.
        loss_slack={"fp32": 5e-4, "fp16": 6e-3, "bf16": 5e-2},
    ),
    "grpo": Method(
        rows=8,
        batch_size=4,
        sequences_per_row=1,
        flags=[
            *("--loss", GRPO_LOSS, "--beta", 0, "--temperature", 1),
            *("--group-size", GROUP_SIZE, "--max-new-tokens", NEW_TOKENS),
            *("--reward", f"{Path(__file__).with_name('reward.py')}:place_in_group"),
        ],
        generated=lambda length: {"prompt": max(1, length - NEW_TOKENS)},
        likely_best=TrlSettings(4),
        ladders=[
            [{"generation_batch": 16}, {"generation_batch": 8}],
            _micro_batches(2, 1),
            _micro_batches(8, 16, 32),
            [{"static_cache": True}],
            [{"continuous_batching": True, "static_cache": False}],
            *_FLASH_ATTENTION,
            *_LIGER,
        ],
        samples=True,
    ),
}
# Those below need a model that calls the tool, or a teacher.
FOR_A_RANDOM_MODEL = tuple(METHODS)
METHODS["tools"] = replace(
    METHODS["grpo"],
    flags=[*METHODS["grpo"].flags, "--max-new-tokens", EPISODE_TOKENS, "--max-turns", MAX_TURNS],
    has_tools=True,
)
METHODS["distill"] = replace(
    METHODS["sft"], ladders=[*_FLASH_ATTENTION, [{"chunked_loss": True}], _micro_batches(2, 4, 8, grouped=True)]
)
