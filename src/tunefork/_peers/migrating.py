"""From a peer's config to tunefork's YAML, whose comments account for every key."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from tunefork._config import flag
from tunefork._config.reading import read_yaml
from tunefork._core.errors import RefusedError
from tunefork._peers.ledger import Ledger
from tunefork._peers.rules import apply_rules
from tunefork._peers.sources import migrate_sources
from tunefork._peers.translation import (
    PEERS,
    add_defaults,
    drop_idle_settings,
    drop_refused_settings,
    find_peer,
    find_trainer,
    method_of,
    required_settings,
    translate_keys,
)


def migrate_file(file: Path, method: str | None, world_size: int) -> dict[str, Any]:
    if not isinstance(world_size, int) or world_size < 1:
        raise RefusedError(f"--world-size counts the devices that the config ran on, so it cannot be {world_size!r}.")
    config = read_yaml(file)
    ledger = Ledger(find_peer(config, file))
    ledger.read(config)
    trainer = find_trainer(ledger, file, method)
    ledger.method = method_of(trainer)

    migrate_sources(ledger, file)
    apply_rules(ledger, trainer, world_size)
    translate_keys(ledger)
    # Before the defaults, so that they stand in for what is refused, and after, since they may be refused too.
    drop_idle_settings(ledger)
    drop_refused_settings(ledger)
    add_defaults(ledger)
    drop_idle_settings(ledger)
    drop_refused_settings(ledger)
    ledger.notes += [f"Nothing carries over as {name}: give {flag(name)}." for name in missing_settings(ledger)]
    ledger.notes = list(dict.fromkeys(ledger.notes))

    parts = ("peer", "method", "settings", "translated", "needless", "unsupported", "notes")
    return {part: getattr(ledger, part) for part in parts} | {"yaml": as_yaml(ledger, file, world_size)}


def as_yaml(ledger: Ledger, file: Path, world_size: int) -> str:
    command = ["tunefork", ledger.method, "--config", "THIS_FILE"]
    command += [f"{flag(name)} {name.upper()}" for name in missing_settings(ledger)]
    if (ranks := world_size if world_size > 1 else ledger.get("num_processes", default=1)) != 1:
        command.append(f"--nproc {shlex.quote(str(ranks))}")
    heading = [f"From the {PEERS[ledger.peer]} config {file}. Run it with:", "  " + " ".join(command)]

    from_keys = ledger.asked | {setting for settings in ledger.translated.values() for setting in settings}
    defaults = [name for name in ledger.settings if name not in from_keys]
    sections = {
        "Unsupported": [f"{key}: {reason}" for key, reason in ledger.unsupported.items()],
        "Notes": ledger.notes,
        "Translated": [f"{key} -> {', '.join(settings)}" for key, settings in ledger.translated.items()],
        f"From {PEERS[ledger.peer]}'s defaults": [", ".join(defaults)] if defaults else [],
        "Needless": [f"{key}: {reason}" for key, reason in ledger.needless.items()],
    }
    account = [_comments([f"{title}:", *(f"  {line}" for line in lines)]) for title, lines in sections.items() if lines]
    # In ASCII, with escapes, so that no pipe's encoding can change a value.
    return "\n".join([_comments(heading), yaml.safe_dump(ledger.settings, sort_keys=False, width=120), *account])


def missing_settings(ledger: Ledger) -> list[str]:
    return [name for name in required_settings(ledger.method) if name not in ledger.settings]


def _comments(lines: list[str]) -> str:
    """A line break in a user's key or value would end the comment, and begin a setting."""
    return "".join("# " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) + "\n" for line in lines)
