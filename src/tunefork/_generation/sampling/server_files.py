"""Writing the policy's present weights into a folder that vLLM loads: as a plain LoRA, or whole."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor, nn

from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import local_part
from tunefork._models.adapters.saved import changes_its_base
from tunefork._models.merged_copy import GatheredPart, gathered_parts, merged_weights
from tunefork._models.nf4 import nf4_weights
from tunefork._models.policy import Policy
from tunefork._models.prequantized import scheme_of
from tunefork._models.saving import save_weights
from tunefork._models.source import ModelSource
from tunefork._models.token_rows import without_rows

# What vLLM's --max-lora-rank takes.
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# By the setting of peft's config.
_NOT_PLAIN = {
    "use_dora": "the adapter is DoRA",
    "target_parameters": "the adapter adapts experts",
    "trainable_token_indices": "token rows train",
    "rank_pattern": "the adapter's ranks differ by layer",
    "alpha_pattern": "the adapter's scales differ by layer",
}


def why_whole(policy: Policy, source: ModelSource) -> str | None:
    """Why loading a LoRA onto the base would not give a server this policy."""
    if not isinstance(policy.model, PeftModel):
        return "every weight trains"
    if nf4_weights(policy.model) or changes_its_base(source):
        return "the base's weights are not those of its files"
    config = policy.model.active_peft_config
    if reason := next((reason for name, reason in _NOT_PLAIN.items() if getattr(config, name, None)), None):
        return reason
    if not all(name.endswith(("lora_A.default.weight", "lora_B.default.weight")) for name in _trained(policy)):
        return "more than a LoRA trains"
    return f"the rank is over {LORA_RANKS[-1]}" if config.r > LORA_RANKS[-1] else None


def why_no_room(policy: Policy, source: ModelSource) -> str | None:
    """Why a server that was started on the base cannot take the whole weights. It keeps its shapes and its ties."""
    if scheme_of(source.config):
        return "its files are quantised"
    model, stored = policy.language_model, source.config.get_text_config()
    if model.config.get_text_config().vocab_size != stored.vocab_size:
        return "it has rows for new tokens"
    ends = [without_rows(each) for each in (model.get_input_embeddings(), model.get_output_embeddings())]
    is_tied = ends[0].weight is ends[1].weight and not any(isinstance(each, LoraLayer) for each in ends)
    if getattr(source.config, "tie_word_embeddings", False) and not is_tied:
        return "its head is no longer tied to its embedding"
    return None


class Capture:
    """All ranks make one and `finish` it. In between, rank 0 writes it."""

    def __init__(self, policy: Policy, parallel: Parallel, source: ModelSource, is_whole: bool) -> None:
        self._policy, self._parallel, self._source, self._is_whole = policy, parallel, source, is_whole
        self._parts: Iterator[GatheredPart] = gathered_parts(policy.language_model, self._gathered)
        self._adapter = ((name, self._gathered(each)) for name, each in _trained(policy).items())

    def write(self, folder: Path, is_for_all_users: bool) -> None:
        policy = self._policy
        if self._is_whole:
            weights = (merged_weights(part, policy.precision.dtype, policy.device) for part in self._parts)
            save_weights(policy.language_model, self._source, weights, folder, self._parallel.file_size)
        else:
            policy.model.active_peft_config.save_pretrained(folder)
            adapter = {name.replace(".default.", "."): each.contiguous() for name, each in self._adapter}
            save_file(adapter, folder / "adapter_model.safetensors")
        for path in (folder, *folder.iterdir()) if is_for_all_users else ():
            path.chmod(0o755 if path.is_dir() else 0o644)

    def finish(self) -> None:
        """Under FSDP every rank goes through all the weights, even after rank 0 has failed to write."""
        if self._parallel.in_lockstep:
            deque[Any](self._parts if self._is_whole else self._adapter, maxlen=0)

    def _gathered(self, tensor: Tensor) -> Tensor:
        """Buffers are not sharded."""
        is_weight = isinstance(tensor, nn.Parameter)
        return self._parallel.full_tensor(tensor, local_part(tensor)) if is_weight else tensor.cpu()


def _trained(policy: Policy) -> dict[str, nn.Parameter]:
    return {name: each for name, each in policy.trainable().items() if not name.startswith("value_head.")}
