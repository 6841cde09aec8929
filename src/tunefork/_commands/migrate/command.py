"""From a peer's file to the account of its migration."""

from pathlib import Path
from typing import Any

from tunefork._commands.migrate import translation
from tunefork._commands.migrate.detection import find_peer, find_trainer, method_of
from tunefork._commands.migrate.display import as_yaml, missing_settings
from tunefork._commands.migrate.ledger import Ledger
from tunefork._commands.migrate.rules import apply_rules
from tunefork._commands.migrate.sources import migrate_sources
from tunefork._config import flag
from tunefork._config.reading import read_yaml
from tunefork._core.errors import RefusedError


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
    translation.translate_keys(ledger)
    # Before the defaults, so that they stand in for what is refused, and after, since they may be refused too.
    translation.drop_idle_settings(ledger)
    translation.drop_refused_settings(ledger)
    translation.add_defaults(ledger)
    translation.drop_idle_settings(ledger)
    translation.drop_refused_settings(ledger)
    ledger.notes += [f"Nothing carries over as {name}: give {flag(name)}." for name in missing_settings(ledger)]
    ledger.notes = list(dict.fromkeys(ledger.notes))

    parts = ("peer", "method", "settings", "translated", "needless", "unsupported", "notes")
    return {part: getattr(ledger, part) for part in parts} | {"yaml": as_yaml(ledger, file, world_size)}
