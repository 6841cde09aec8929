"""Where an export may go, and how it gets there whole."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunefork._commands.export.settings import ExportSettings
from tunefork._core.errors import RefusedError, RunFailedError, first_line
from tunefork._core.files import atomic_write, recover_from_kill, sole_writer
from tunefork._runs.folder import ENTRIES, holds_run

# What an export consists of, in any format. `--overwrite` replaces no other file.
_MODEL_FILE = re.compile(
    r"README\.md|chat_template\.jinja|(\w+_)?config\.json|model.*\.safetensors(\.index\.json)?"
    r"|tokenizer\.\w+|(special_tokens_map|added_tokens|vocab)\.json|(merges|vocab)\.txt|spiece\.model"
    r"|LICENSE(\.txt)?|NOTICE|model\.gguf|Modelfile|adapter_model\.safetensors|base_quantization\.json"
)


def is_model_file(name: str) -> bool:
    return bool(_MODEL_FILE.fullmatch(name))


def refuse_unfit_out(settings: ExportSettings, origin: Path) -> None:
    out = settings.out.resolve()
    if blocker := next((path for path in (out, *out.parents) if path.exists() and not path.is_dir()), None):
        raise RefusedError(f"--out needs a folder, and {blocker} is a file.")
    refuse_replacing(out, origin, "what is to be exported")
    refuse_replacing(out, Path.cwd(), "the current folder")
    if holds_run(out) or any(holds_run(path.parent) and path.name in ENTRIES for path in (out, *out.parents)):
        raise RefusedError(f"{out} belongs to a run, which an export would damage. Choose another --out.")
    held = sorted(out.iterdir()) if out.is_dir() else []
    if stranger := next((path for path in held if not path.is_file() or not is_model_file(path.name)), None):
        raise RefusedError(f"{out} holds {stranger.name}, which is no part of an export. Choose another --out.")
    if held and not settings.overwrite:
        raise RefusedError(f"{out} is not empty. Choose another --out, or pass --overwrite to replace its model.")


def refuse_replacing(out: Path, needed: Path, what: str) -> None:
    if needed.resolve().is_relative_to(out.resolve()):
        raise RefusedError(f"An export to {out} would replace {what}. Choose another --out.")


@contextmanager
def writing_export(out: Path) -> Iterator[Path]:
    """An empty folder, which becomes `out` if the block ends well. Until then `out` stays as it is."""
    out = out.resolve()
    try:
        with sole_writer(out):
            recover_from_kill(out)
            with atomic_write(out) as folder:
                folder.mkdir()
                yield folder
    except OSError as error:
        raise RunFailedError(f"Cannot write the export to {out}: {first_line(error)}") from None
