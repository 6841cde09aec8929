"""Those of TRL's settings that change its speed and not its results."""

from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class TrlSettings:
    micro_batch: int
    """Records in a pass, or completions for grpo."""
    checkpointing: bool = False
    grouped: bool = False
    """Sort each step's records by length. TRL's own sampler would also move records between steps."""
    padding_free: bool = False
    precompute: bool = False
    """Make the reference's passes before the first step. They are timed with that step."""
    generation_batch: int = 0
    """Completions sampled at once, if not the whole step's. Prompts are padded to the longest of them."""
    static_cache: bool = False
    continuous_batching: bool = False
    chunked_loss: bool = False
    """Give GKDTrainer the loss of DistillationTrainer, which itself learns only on policy."""
    flash_attention: bool = False
    liger: bool = False

    def __str__(self) -> str:
        return ",".join(_word(name, value) for name, value in asdict(self).items() if value)

    @classmethod
    def parse(cls, text: str, choices: list[dict[str, Any]]) -> Self:
        """Read what `str` gives, if it is made of `choices`."""
        known = {_word(name, value): (name, value) for choice in choices for name, value in choice.items() if value}
        words = text.split(",")
        if not set(words) <= set(known) or not words[0].startswith("micro-batch"):
            raise ValueError(f"expected a micro-batch, then switches, with commas, out of: {' '.join(sorted(known))}")
        return cls(**dict(known[each] for each in words))

    @property
    def is_possible(self) -> bool:
        return self.generation_batch % self.micro_batch == 0 and not (self.static_cache and self.continuous_batching)


def _word(name: str, value: object) -> str:
    return name.replace("_", "-") + ("" if value is True else f"={value}")
