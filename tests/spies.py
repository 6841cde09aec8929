"""Seeing which fast paths really run. Each equals its reference, so a result alone cannot tell."""

from collections import Counter

from tunefork._generation.sampling.decoders import PaddedDecoder
from tunefork._generation.sampling.paged_decoders import FastDecoder
from tunefork._kernels.attention import ForestAttention
from tunefork._kernels.head import ChunkedHead
from tunefork._models.fast import layers, patches
from tunefork._models.fast.folding import Folding
from tunefork._models.fast.projections import Projections

FOREST, HEAD, DECODING, CHECKPOINTING = "prefix forest", "chunked head", "shared decoding", "gradient checkpointing"
FOLDING, PADDED_DECODING = "folding", "padded decoding"
# From the least that can be fused to the most.
PROJECTION, MLP, LAYER = "fused projection", "fused MLP", "fused decoder layer"
ALL_OF_A_FORWARD = frozenset({FOREST, HEAD, PROJECTION, MLP, LAYER})

_WATCHED = {
    FOREST: (ForestAttention, "__call__"),
    HEAD: (ChunkedHead, "__call__"),
    DECODING: (FastDecoder, "advance"),
    FOLDING: (Folding, "fold"),
    PADDED_DECODING: (PaddedDecoder, "start"),
    CHECKPOINTING: (patches, "recomputed"),
    PROJECTION: (Projections, "__call__"),
    MLP: (layers._GatedMlp, "on_rows"),
    LAYER: (layers._DecoderLayer, "_attend"),
}
# What each tiny model lacks of a forward's fast paths.
_LACKS = {
    "qwen3_moe": {MLP},
    "gemma2": {FOREST, LAYER},
    "phi": {MLP, LAYER},
    "phi3": {MLP, LAYER},
    "gpt2": {PROJECTION, MLP, LAYER},
    "lfm2": {LAYER},
}
_FOLDED = {"gemma2", "lfm2"}


def paths_of(family, has_lora=False):
    """LoRA's own matrices are linear layers, which GPT-2's are not."""
    folding = {FOLDING} if family in _FOLDED else set()
    return ALL_OF_A_FORWARD - _LACKS.get(family, set()) | folding | ({PROJECTION} if has_lora else set())


def count_fast_paths(monkeypatch):
    """The calls of each from now on. Clear it after the start-up check, which tries them all."""
    calls = Counter()

    def counting(name, function):
        def counted(*arguments, **keywords):
            calls[name] += 1
            return function(*arguments, **keywords)

        return counted

    for name, (owner, attribute) in _WATCHED.items():
        monkeypatch.setattr(owner, attribute, counting(name, getattr(owner, attribute)))
    return calls
