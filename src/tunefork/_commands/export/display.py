"""An export's result in words, for the terminal and the model card."""

from typing import Any

from tunefork._core.terminal import printable, stdout


def print_export(result: dict[str, Any]) -> None:
    step = "" if result["step"] is None else f" of step {result['step']:,}"
    lines = [
        f"Wrote the model{step} to {result['out']}: {result['bytes'] / 1e6:,.1f} MB.",
        f"dtype: {result['dtype']} ({result['dtype_reason']})",
        *describe_gap(result),
    ]
    stdout.print(printable("\n".join(lines)))


def describe_gap(result: dict[str, Any]) -> list[str]:
    lines = [
        f"Largest gap from the trained model's {result['compared']}, on {result['tokens']} tokens: "
        f"{result['gap']:.2e}. Rounding explains up to {result['limit']:.2e}."
    ]
    if (share := result["share_of_effect"]) is not None:
        lines.append(
            f"In root mean square the gap is {result['rms_gap']:.2e}, "
            f"which is {100 * share:.3g}% of the adapter's own effect of {result['rms_effect']:.2e}."
        )
    return lines
