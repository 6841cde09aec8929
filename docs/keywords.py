"""Writes the table at the end of guides/from-trl.md from the table that `migrate` uses. `make docs` runs it."""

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
    option = f"`{flag(row.setting)}`" + (f", or in Python `{row.python}`" if row.python else "")
    text = ". ".join(filter(None, [option, row.note, row.caution])).removesuffix(".")
    return spelled(text, lambda name: f"`{flag(name)}`")


def page() -> str:
    """The other keywords need no row: an error, or `migrate`, gives the reason to whoever uses one."""
    rows = "".join(f"| {_names(row)} | {_meaning(row)} |\n" for row in keywords() if row.setting)
    return f"{GUIDE.read_text().partition(MARK)[0]}{MARK}\n| There | Here |\n|---|---|\n{rows}"


if __name__ == "__main__":
    GUIDE.write_text(page())
