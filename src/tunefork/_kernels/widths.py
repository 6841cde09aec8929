"""The sizes of a model that matter to a kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Widths:
    """The sizes on which a kernel's choice, and so its faults, can depend."""

    hidden: int = 64
    intermediate: int = 176
    heads: int = 4
    key_heads: int = 2
    head_size: int = 64
    vocabulary: int = 384
    # Value heads of another size than the keys', as in latent attention.
    has_narrow_values: bool = False
    # Of a mixture of experts: their number, those that a token meets, and the inner width of each.
    experts: int = 0
    experts_per_token: int = 0
    expert_intermediate: int = 0
