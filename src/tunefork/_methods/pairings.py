"""Which adapters go with which methods and kinds of parallelism."""

from tunefork._config import TrainSettings
from tunefork._errors import RefusedError


def refuse_impossible_pairing(method: str, settings: TrainSettings) -> None:
    if reason := why_not(method, settings.adapter, settings.quantize, settings.parallel):
        raise RefusedError(reason)


def why_not(method: str, adapter: str, quantize: str, parallel: str) -> str | None:
    if adapter == "cpt" and method != "sft":
        return f"--adapter cpt brings its own loss, so it cannot train by {method}. Use sft, or another adapter."
    if adapter == "cpt" and parallel == "fsdp":
        return "--adapter cpt replaces its weights in every pass, which FSDP would not follow. Use --parallel ddp."
    if adapter == "eva" and parallel == "fsdp":
        return (
            "--adapter eva reads activations from the whole model on every rank, before any could be sharded. "
            "Use --parallel ddp, or take one step that way and give its run to FSDP as --model."
        )
    if quantize != "none" and adapter == "none":
        return f"--quantize {quantize} freezes the weights, so it needs an adapter. Leave out --adapter none."
    if quantize != "none" and parallel == "fsdp":
        return f"FSDP cannot shard the packed weights of --quantize {quantize}. Use --parallel ddp, or leave it out."
    return None
