"""Figures as a person reads them."""

import json
from typing import Any


def figure(number: float, digits: int = 4) -> str:
    if 1000 <= abs(number) < 1e12:
        return f"{number:,.0f}"
    if number and not 1e-3 <= abs(number) < 1000:
        mantissa, exponent = f"{number:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{number:.{digits}g}"


def compact(number: float) -> str:
    """Short enough for an axis."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(number) < 1000 * size:
            return f"{number / size:g}{suffix}"
    return figure(number, digits=6)


def percent(share: float) -> str:
    return f"{figure(100 * share, digits=3)}%"


def memory(size: float) -> str:
    return f"{figure(size / 1e9, digits=3)} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def value(content: Any) -> str:
    """Anything that a run's files can hold."""
    if content is None:
        return "unset"
    if isinstance(content, bool):
        return "yes" if content else "no"
    if isinstance(content, int):
        return f"{content:,}"
    if isinstance(content, float):
        return f"{content:.6g}"
    if isinstance(content, list | dict):
        return json.dumps(content, ensure_ascii=False, default=str, skipkeys=True)
    return str(content)
