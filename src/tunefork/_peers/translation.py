"""Recognising whose config a file is, and translating its keys into settings."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tunefork._config.peers import Keyword, find_keyword, peer_defaults, peer_notes, spelled
from tunefork._config.reading import read_settings
from tunefork._core.errors import RefusedError
from tunefork._objectives.dpo import LOSSES
from tunefork._objectives.methods import METHODS, refuse_incompatible
from tunefork._peers.differences import is_idle_when_off
from tunefork._peers.ledger import Ledger, name_of, words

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


_OFF = "it is empty or switched off"
# Of two settings that clash the earlier stays, so those that define a run come first.
_FIRST = ("model", "data", "eval_data", "reward", "adapter", "loss", "parallel")


def translate_keys(ledger: Ledger) -> None:
    for key in ledger.open_keys():
        value, row = ledger.values[key], find_keyword(name_of(key), ledger.peer, ledger.method)
        if value is None and row and row.setting == "max_length" and ledger.peer == "trl":
            # Here a null is not the default: it lifts the limit.
            ledger.settings.setdefault("max_length", None)
            ledger.translated[key] = ["max_length"]
        elif value in (None, "", [], {}):
            ledger.needless[key] = _OFF
        elif row and row.for_lora and ledger.settings["adapter"] == "none":
            ledger.needless[key] = "the run has no adapter"
        elif row and row.otherwise and value not in (*row.off, "", [], {}):
            ledger.unsupported[key] = spelled(row.otherwise)
        elif row and row.needless:
            ledger.needless[key] = spelled(row.needless)
        elif row and value in row.off:
            ledger.needless[key] = "it asks for what tunefork does anyway"
        elif row and row.setting and not row.by_code:
            _translate(ledger, key, value, row)
        elif not value and is_idle_when_off(name_of(key), is_in_table=row is not None):
            ledger.needless[key] = _OFF
        else:
            ledger.unsupported[key] = _why_unsupported(row, ledger.method)
        if row and row.caution and value and value not in row.off and key not in ledger.unsupported:
            ledger.notes.append(f"{key}: {spelled(row.caution)}")


def _why_unsupported(row: Keyword | None, method: str) -> str:
    if row is None:
        return f"tunefork has nothing like it for {method}"
    return spelled(row.unsupported) or f"it cannot be read in this form; set {row.setting} yourself"


def _translate(ledger: Ledger, key: str, value: Any, row: Keyword) -> None:
    if row.values and str(value).lower() not in row.values:
        ledger.unsupported[key] = f"there is no {value!r}; these carry over: {', '.join(row.values)}"
        return
    value = row.values[str(value).lower()] if row.values else value
    if ledger.settings.setdefault(row.setting, value) == value:
        ledger.translated[key] = [row.setting]
    else:
        ledger.unsupported[key] = f"another key has set {row.setting} to {ledger.settings[row.setting]!r}"


def add_defaults(ledger: Ledger) -> None:
    has_adapter = ledger.settings["adapter"] != "none"
    defaults = peer_defaults(ledger.peer, "all") | (peer_defaults(ledger.peer, "lora") if has_adapter else {})
    defaults |= peer_defaults(ledger.peer, ledger.method)
    ledger.notes += peer_notes(ledger.peer, ledger.method)
    ledger.settings |= {name: value for name, value in defaults.items() if name not in ledger.settings}


def drop_idle_settings(ledger: Ledger) -> None:
    """The peers ignore these, and tunefork would refuse them or act on them."""
    settings, idle = ledger.settings, {}
    if "steps" in settings:
        idle["epochs"] = "max_steps takes its place"
    if not settings.keys() & {"eval_data", "eval_share"}:
        idle |= dict.fromkeys(("eval_every", "patience"), "no records are held out")
    if ledger.get("save_strategy") in ("no", False, "epoch"):
        idle["save_every"] = "save_strategy does not count steps"
    if ledger.method == "grpo" and settings.get("updates_per_rollout", 1) == 1:
        idle |= dict.fromkeys(("clip", "clip_high", "ratio"), "with one update for each rollout, every ratio is 1")
    has_no_dropout = ledger.method in ("dpo", "kto") or (ledger.peer, ledger.method) == ("trl", "reward")
    if ledger.get("disable_dropout", default=has_no_dropout):
        idle["lora_dropout"] = "every dropout is off there too, by disable_dropout"
    elif ledger.method in ("grpo", "ppo"):
        reason = "the model that trains must be the one that sampled"
        ledger.withdraw("lora_dropout", reason, is_needless=not settings.get("lora_dropout"))
    for setting, reason in idle.items():
        ledger.withdraw(setting, reason, is_needless=True)


def required_settings(method: str) -> list[str]:
    return [name for name, field in METHODS[method].settings.model_fields.items() if field.is_required()]


def drop_refused_settings(ledger: Ledger) -> None:
    """The method's own checks decide, so that what is printed is accepted."""
    accepted: dict[str, Any] = dict.fromkeys(required_settings(ledger.method), "stand-in")
    waiting = dict.fromkeys([*(name for name in _FIRST if name in ledger.settings), *ledger.settings], "")
    # A setting may need a later one, as eval_every needs eval_share.
    for _ in range(2):
        for name in list(waiting):
            trial = accepted | {name: ledger.settings[name]}
            try:
                refuse_incompatible(ledger.method, read_settings(METHODS[ledger.method].settings, trial))
            except RefusedError as error:
                waiting[name] = str(error)
            else:
                accepted = trial
                del waiting[name]
    for name, reason in waiting.items():
        ledger.withdraw(name, reason.removesuffix("."))
    order = [*(name for name in _FIRST if name in ledger.settings), *ledger.settings]
    ledger.settings = {name: ledger.settings[name] for name in order}
