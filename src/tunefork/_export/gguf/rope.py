"""A model's rotary embedding in llama.cpp's terms."""

import copy
import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tunefork._export.gguf.families import Family

_YARN_BETAS = {"beta_fast": 32, "beta_slow": 1}
# A frequency that is divided by this does not rotate.
_STILL = 1e30


class Rope:
    """That of the layers with full attention. With LongRoPE, `is_long` says which factors the run was trained with."""

    def __init__(self, config: Any, head_size: int, family: Family, is_long: bool) -> None:
        self._config, self._family, self._is_long = config, family, is_long
        self._layer_type = "full_attention" if "full_attention" in config.rope_parameters else None
        self._rope = config.rope_parameters[self._layer_type] if self._layer_type else config.rope_parameters
        self.kind = self._rope["rope_type"]
        # Proportional RoPE spans the head, with frequencies of zero for its unrotated part.
        share = 1 if self.kind == "proportional" else self._rope.get("partial_rotary_factor", 1)
        self._width = int(head_size * share)
        self._betas = {name: self._rope.get(name) or usual for name, usual in _YARN_BETAS.items()}
        is_usual_yarn = self._betas == _YARN_BETAS and self._rope.get("truncate", True)
        by_factors = ("llama3", "proportional", *["yarn"] * (not is_usual_yarn))
        self._has_factors = family.takes_rope_factors and self.kind in by_factors

    @property
    def is_known(self) -> bool:
        is_long_rope = self.kind == "longrope" and self._family.arch == gguf.MODEL_ARCH.PHI3
        return self._has_factors or is_long_rope or self.kind in ("default", "linear", "yarn")

    @property
    def server_options(self) -> list[str]:
        """llama.cpp does not read YaRN's betas from the file."""
        if self.kind != "yarn" or self._has_factors:
            return []
        betas = self._betas if self._rope.get("truncate", True) else self._nearest_betas()
        unusual = {name: value for name, value in betas.items() if value != _YARN_BETAS[name]}
        return [word for name, value in unusual.items() for word in (f"--yarn-{name.replace('_', '-')}", f"{value:g}")]

    def _nearest_betas(self) -> dict[str, float]:
        """llama.cpp always widens YaRN's ramp to whole channels. These betas give the ramp nearest to an exact one."""
        wanted = self._computed()[0]
        # A beta is a number of turns, and this ratio of betas moves an end of the ramp by one channel.
        step = self._rope["rope_theta"] ** (2 / self._width)
        fast, slow = self._betas.values()

        def error(betas: dict[str, float]) -> float:
            config = copy.deepcopy(self._config)
            config.rope_parameters |= betas | {"truncate": True}
            return float((ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")[0] - wanted).abs().max())

        ends = product((fast, fast / step), (slow, slow * step))
        return min((dict(zip(_YARN_BETAS, each, strict=True)) for each in ends), key=error)

    def describe(self, writer: Any) -> None:
        rope, original = self._rope, self._rope.get("original_max_position_embeddings")
        writer.add_rope_freq_base(rope["rope_theta"])
        writer.add_rope_dimension_count(self._width)
        if self.kind in ("yarn", "longrope") or self._family.arch == gguf.MODEL_ARCH.PHI3:
            writer.add_rope_scaling_orig_ctx_len(original or self._config.max_position_embeddings)
        if self.kind == "default":
            return
        scale = self._computed()[1]
        if self.kind in ("linear", "yarn") and not self._has_factors:
            factor = rope["factor"] or self._config.max_position_embeddings / original
            writer.add_rope_scaling_type(gguf.RopeScalingType(self.kind))
            writer.add_rope_scaling_factor(factor)
            # llama.cpp applies YaRN's usual scale of attention by itself.
            scale /= 1 + 0.1 * math.log(max(1, factor)) if self.kind == "yarn" else 1
        if self.kind == "yarn":
            writer.add_rope_scaling_yarn_beta_fast(self._betas["beta_fast"])
            writer.add_rope_scaling_yarn_beta_slow(self._betas["beta_slow"])
        if not math.isclose(scale, 1):
            writer.add_rope_scaling_attn_factors(scale)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """What each frequency is divided by."""
        if self.kind == "longrope":
            # llama.cpp chooses by the size of its context, and not by the prompt. Both are the trained ones.
            trained = torch.tensor(self._rope["long_factor" if self._is_long else "short_factor"], dtype=torch.float32)
            yield from dict.fromkeys(("rope_factors_long.weight", "rope_factors_short.weight"), trained).items()
        elif self._has_factors or self._family.arch == gguf.MODEL_ARCH.GEMMA4:
            plain = self._rope["rope_theta"] ** -(torch.arange(0, self._width, 2) / self._width)
            scaled = self._computed()[0] if self._has_factors else plain
            yield "rope_freqs.weight", (plain / scaled).clamp(max=_STILL)

    def _computed(self) -> tuple[Tensor, float]:
        """transformers' frequencies, and its scale of queries and keys."""
        return ROPE_INIT_FUNCTIONS[self.kind](self._config, "cpu", layer_type=self._layer_type)
