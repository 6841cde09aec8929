"""What `--dry-run` prints."""

from typing import Any

from tunefork._core.terminal import printable, stdout

_VERDICTS = {True: "It fits.", False: "It does not fit.", None: "Whether it fits is not known."}


def print_plan(plan: dict[str, Any]) -> None:
    for line in (*_work_lines(plan), "", *_memory_lines(plan), "", *_verdict_lines(plan)):
        stdout.print(printable(line))


def _work_lines(plan: dict[str, Any]) -> list[str]:
    ranks = f"{plan['mesh']['value']} ({plan['mesh']['reason']})" if plan["parallel"] else "1"
    bound = "at most " if plan["tokens_are_upper_bounds"] else ""
    rows = {
        "device": f"{plan['device']['type']} ({plan['device']['name']}) in {plan['precision']}",
        "ranks": ranks,
        "steps": f"{plan['steps']:,}",
        "tokens": f"{bound}{plan['tokens']:,}, of which {bound}{plan['trained_tokens']:,} are trained",
    }
    if plan["images"]:
        rows["images"] = f"{plan['images']:,}, through a tower of {plan['tower_weights']:,} weights"
    if budget := plan["micro_tokens"]:
        rows["token budget"] = f"{budget['value']:,} ({budget['reason']})"
        rows["recompute"] = f"{'yes' if plan['recompute']['value'] else 'no'} ({plan['recompute']['reason']})"
        for name, label in (("tile_mlps", "tiled MLPs"), ("offload_activations", "offloading")):
            if plan[name]["value"]:
                rows[label] = f"yes ({plan[name]['reason']})"
        rows["micro-batch"] = f"at most {plan['largest_pass_tokens']:,} tokens"
    if sent := {name: size for name, size in (plan["sent_bytes"] or {}).items() if size}:
        kinds = ", ".join(f"{name} {_size(size)}" for name, size in sent.items())
        rows["exchanged"] = f"each rank sends up to {_size(sum(sent.values()))} in a step: {kinds}"
    rows["checkpoint"] = _size(plan["checkpoint_bytes"])
    return [f"{name:<14}{text}" for name, text in rows.items()]


def _memory_lines(plan: dict[str, Any]) -> list[str]:
    rows = {**plan["memory_bytes"], "free": plan["free_memory_bytes"]}
    lines = [f"Memory of each rank at its peak, in {plan['fullest_phase']}:"]
    lines += [f"  {name.replace('kv_cache', 'KV cache'):<12}{_size(size):>10}" for name, size in rows.items()]
    lines.append("By phase: " + ", ".join(f"{name} {_size(size)}" for name, size in plan["phase_bytes"].items()) + ".")
    if on_host := plan["offloaded_bytes"] + plan["offloaded_activation_bytes"]:
        lines.append(f"Each rank also keeps {_size(on_host)} in host memory.")
    if plan["expert_parallel"] > 1:
        lines.append("This takes the routing as balanced. A rank whose experts get more tokens needs more.")
    if problem := plan["why_no_activations"]:
        lines.append(f"Activations are left out, since this model cannot run without values: {problem}")
    return lines


def _verdict_lines(plan: dict[str, Any]) -> list[str]:
    lines = [_VERDICTS[plan["fits"]]]
    if plan["advice"]:
        lines[0] += f" It would with{' any one of these' * (len(plan['advice']) > 1)}:"
        lines += [f"  {option['flags']}  ({_size(option['total_bytes'])})" for option in plan["advice"]]
    elif plan["fits"] is False:
        shorter = "a lower --max-new-tokens, " if plan["tokens_are_upper_bounds"] else ""
        lines[0] += f" Try {shorter}a smaller model, or more memory or hosts."
    return lines


def _size(size: int | None) -> str:
    if size is None:
        return "unknown"
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
