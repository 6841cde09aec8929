"""The value of `--kernels`."""

from typing import Annotated

from pydantic import AfterValidator

MODES = ("auto", "reference", "fastest")
# `_kernels/candidates.py` says what each is. They are named here too, so that a mistake is refused without torch.
KERNEL_NAMES = {
    "attention": ("sdpa", "tiles", "varlen", "triton", "flex"),
    **dict.fromkeys(("norm", "rotary", "gate", "head"), ("eager", "compiled")),
    "experts": ("grouped", "loop"),
}


def read_kernels(text: str) -> tuple[str, dict[str, str]]:
    """The mode, and the kernel that is pinned for each operator, from words such as `fastest,attention=tiles`."""
    mode, pins = "auto", {}
    for word in text.lower().replace(" ", "").split(","):
        operator, _, name = word.partition("=")
        if word in MODES:
            mode = word
        elif operator not in KERNEL_NAMES:
            raise ValueError(
                f"expected {', '.join(MODES)}, or pins such as attention=tiles for any of {', '.join(KERNEL_NAMES)}"
            )
        elif name not in KERNEL_NAMES[operator]:
            raise ValueError(f"the kernels for {operator} are {', '.join(KERNEL_NAMES[operator])}")
        else:
            pins[operator] = name
    return mode, pins


def _checked(text: str) -> str:
    read_kernels(text)
    return text


Kernels = Annotated[str, AfterValidator(_checked)]
