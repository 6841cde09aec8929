"""What a device may or may not be able to do."""

from enum import StrEnum


class Capability(StrEnum):
    """`Device.lacks` answers for each, through the method named `why_no_<value>`."""

    BF16 = "bf16"
    NATIVE_BF16 = "native_bf16"
    # With loss scaling.
    FP16 = "fp16"
    NATIVE_FP16 = "native_fp16"
    FLOAT64 = "float64"
    # Without it, attention is the model's own eager one.
    SDPA = "sdpa"
    # SDPA's `is_causal`. Without it, the forest uses masks and the plain forward eager attention.
    CAUSAL_FLAG = "causal_flag"
    # An SDPA that keeps no scores for the backward pass. Without it, the forest's attention goes by tiles.
    FUSED_ATTENTION = "fused_attention"
    # What the candidates in `_kernels/candidates.py` need.
    COMPILER = "compiler"
    TRITON = "triton"
    VARLEN = "varlen"
    FLEX_ATTENTION = "flex_attention"
    # Capturing a decoding step's kernels once, and replaying them.
    GRAPHS = "graphs"
    FUSED_ADAMW = "fused_adamw"
    # Its NF4 kernels. Without them, `--quantize nf4` uses torch's own operators.
    BITSANDBYTES = "bitsandbytes"
    EVENT_TIMING = "event_timing"
    COLLECTIVES = "collectives"
    FSDP = "fsdp"
    FREE_MEMORY = "free_memory"
    PEAK_MEMORY = "peak_memory"
