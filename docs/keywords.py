"""Writes the tables at the end of guides/from-trl.md from the table that `migrate` uses. `make docs` runs it."""

from pathlib import Path

from tunefork._config import flag
from tunefork._config.peers import Keyword, keywords, spelled

GUIDE = Path(__file__).parent / "guides" / "from-trl.md"
MARK = "<!-- `make docs` writes the rest of this page from src/tunefork/_config/peers.toml. -->\n"


def _names(row: Keyword) -> str:
    names = ", ".join(f"`{name}`" for name in row.names.split())
    where = ", ".join([*row.peer.split(), *row.methods.split()])
    return f"{names} ({where})" if where else names


def _meaning(row: Keyword) -> str:
    if row.setting:
        parts = [f"`{flag(row.setting)}`" + (f", or in Python `{row.python}`" if row.python else ""), row.note]
    else:
        reason = row.needless or row.unsupported
        parts = [reason if reason.startswith("tunefork") else reason[0].upper() + reason[1:]]
        if row.otherwise:
            parts.append(f"Any value but `{str(row.off[0]).lower()}` is unsupported")
    return spelled(". ".join(filter(None, [*parts, row.caution])).removesuffix("."), lambda name: f"`{flag(name)}`")


def page() -> str:
    text = GUIDE.read_text().partition(MARK)[0] + MARK
    for kind, title, heading in [
        ("setting", "Translated", "Here"),
        ("needless", "Needless", "Why"),
        ("unsupported", "Unsupported", "Here"),
    ]:
        text += f"\n### {title}\n\n| There | {heading} |\n|---|---|\n"
        text += "".join(f"| {_names(row)} | {_meaning(row)} |\n" for row in keywords() if getattr(row, kind))
    return text


if __name__ == "__main__":
    GUIDE.write_text(page())
