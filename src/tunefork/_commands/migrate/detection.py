"""Whose config a file is, and for which method."""

import re
from collections.abc import Collection
from pathlib import Path

from tunefork._commands.migrate.ledger import Ledger, words
from tunefork._core.errors import RefusedError
from tunefork._objectives.dpo.settings import LOSSES
from tunefork._objectives.methods import METHODS

PEERS = {"trl": "TRL", "axolotl": "axolotl", "llama-factory": "LLaMA-Factory"}
# The peers' trainers that are losses of dpo here.
DPO_VARIANTS = ("ipo", "orpo", "cpo", "simpo")

_MARKS = {
    "axolotl": {"base_model", "micro_batch_size", "sequence_len", "num_epochs", "rl"},
    "llama-factory": {"stage", "finetuning_type", "cutoff_len", "template", "dataset_dir", "lora_target", "dataset"},
}
_STAGES = {"pt": "sft", "rm": "reward"}
_TRL_MARKS = {
    "grpo": ("reward_funcs", "reward_model_name_or_path", "num_generations"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "cpo": ("cpo_alpha", "simpo_gamma"),
    "sft": ("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss"),
}
_TRL_TRAINERS = (*METHODS, "orpo", "cpo", "rloo", "gkd", "distillation")


def find_peer(keys: Collection[str], file: Path) -> str:
    if not keys:
        raise RefusedError(f"{file} holds no settings.")
    if {"model", "data"} <= set(keys):
        raise RefusedError(f"{file} is in tunefork's own words already. Give it to a method as --config.")
    return next((peer for peer, marks in _MARKS.items() if not marks.isdisjoint(keys)), "trl")


def find_trainer(ledger: Ledger, file: Path, asked: str | None) -> str:
    """One of the `METHODS` or of the `DPO_VARIANTS`."""
    stated = _stated(ledger)
    if stated and asked and method_of(stated) != method_of(asked):
        raise RefusedError(f"{file} is a config for {stated}, not for {asked}. Leave out --method.")
    trainer = stated or asked or _guess(ledger, file)
    if trainer in ("distill", "distillation", "gkd"):
        raise RefusedError(f"migrate does not read configs for {trainer}. See `tunefork distill --help`.")
    if method_of(trainer) not in METHODS:
        raise RefusedError(f"There is no method {trainer!r} here: tunefork has {', '.join(METHODS)}.")
    return trainer


def method_of(trainer: str) -> str:
    return "dpo" if trainer in DPO_VARIANTS else trainer


def _stated(ledger: Ledger) -> str | None:
    if ledger.peer == "llama-factory" and (stage := ledger.get("stage")):
        ledger.credit("the method", "stage")
        return _STAGES.get(str(stage), str(stage))
    if ledger.peer != "axolotl":
        return None
    if ledger.get("process_reward_model"):
        return "process_reward_model"
    for name, trainer in (("rl", str(ledger.get("rl"))), ("reward_model", "reward")):
        if ledger.get(name):
            ledger.credit("the method", name)
            return trainer
    return None


def _guess(ledger: Ledger, file: Path) -> str:
    if ledger.peer != "trl":
        return "sft"
    # TRL takes the method on its command line.
    parts = re.split(r"[^a-z]+", f"{file.parent.name} {file.stem}".lower())
    named = [part for part in reversed(parts) if part in _TRL_TRAINERS]
    marked = [trainer for trainer, names in _TRL_MARKS.items() if ledger.keys(*names)]
    if "rloo" in named:
        # Its keys are GRPO's.
        marked = []
    losses = set(words(ledger.get("loss_type")))
    trainer = next(iter(marked + named), "dpo" if ledger.keys("beta") or losses.intersection(LOSSES) else "sft")
    ledger.notes.append(f"A TRL config does not name its method. If it is not {trainer}, migrate again with --method.")
    return trainer
