"""`migrate`: another trainer's config as tunefork's."""

from pathlib import Path
from typing import Any

from tunefork._config.signatures import FilePath
from tunefork._core.terminal import warn, write


def migrate(file: FilePath, method: str | None = None, world_size: int = 1) -> dict[str, Any]:
    """Translate a TRL, axolotl or LLaMA-Factory config that ran on `world_size` devices.

    Returns the `peer`, the `method`, its `settings` and their `yaml`. Each key of the file is in `translated`, with
    the settings that it became, or in `needless` or `unsupported`, with the reason. `notes` says what else differs.
    """
    from tunefork._peers.migrating import migrate_file

    return migrate_file(Path(file), method, world_size)


def main(file: str, method: str | None, world_size: int) -> int:
    """Print a TRL, axolotl or LLaMA-Factory config as tunefork's YAML."""
    result = migrate(file, method, world_size)
    write(result["yaml"])
    for key, reason in result["unsupported"].items():
        warn(f"{key} is unsupported: {reason}.")
    return 0
