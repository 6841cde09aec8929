"""Settings under which a sound device computes fp32 products with fewer digits. Some containers come with them."""

import os

import torch

# TF32 keeps 10 bits. A larger gap is not its doing.
_LARGEST_GAP = 2e-2


def matmul_settings() -> dict[str, str]:
    """torch's precision for fp32 products, and the variables by which torch or a driver can be told to use TF32."""
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:
        # torch gives no single answer once a backend has a setting of its own.
        precision = "by backend"
    return {"precision": precision, **{name: os.environ[name] for name in sorted(os.environ) if "TF32" in name}}


def blame_tf32(gap: float | None) -> str | None:
    """Advice for an fp32 probe that is off by `gap`, if these settings would explain that."""
    settings = matmul_settings()
    precision = settings.pop("precision")
    variables = [name for name, value in settings.items() if value == "1"]
    if gap is None or gap > _LARGEST_GAP or (precision == "highest" and not variables):
        return None
    way_out = f"Unset {' and '.join(variables)}" if variables else 'Leave that precision at "highest"'
    return (
        "The likely cause is not the device: the environment turns on TF32, which rounds fp32 products "
        f"(torch's float32 matmul precision is {precision!r}). {way_out}, or use --precision bf16"
    )
