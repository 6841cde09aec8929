"""A migration as YAML, whose comments account for every key."""

from pathlib import Path

import yaml

from tunefork._commands.migrate.detection import PEERS
from tunefork._commands.migrate.ledger import Ledger
from tunefork._commands.migrate.translation import required_settings
from tunefork._config import flag


def as_yaml(ledger: Ledger, file: Path, world_size: int) -> str:
    command = ["tunefork", ledger.method, "--config", "THIS_FILE"]
    command += [f"{flag(name)} {name.upper()}" for name in missing_settings(ledger)]
    if (ranks := world_size if world_size > 1 else ledger.get("num_processes", default=1)) != 1:
        command.append(f"--nproc {ranks}")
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
