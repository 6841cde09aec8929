"""NF4 as bitsandbytes has it."""

import bitsandbytes.functional as bnb


def bitsandbytes_rounding(weight):
    """As one row: the AVX-512 kernel of bitsandbytes 0.50 takes wrong scales for rows of 32 or 48."""
    packed, state = bnb.quantize_4bit(weight.bfloat16().to(weight.dtype).view(1, -1), blocksize=64, quant_type="nf4")
    return bnb.dequantize_4bit(packed, state).view(weight.shape)
