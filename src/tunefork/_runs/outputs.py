"""The output guard: the only code that deletes or replaces what a command has written.

Each output folder keeps a list of the files that tunefork wrote there. The guard removes listed files only, never an
input of the command, and only once the replacement is whole.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ValidationError

from tunefork._core.errors import RefusedError
from tunefork._core.files import atomic_write, flush_all, partial_beside, publish, remove, remove_partials
from tunefork._core.terminal import say
from tunefork._runs import migration
from tunefork._runs.folder import (
    CHECKPOINTS,
    EARLIER_MODELS,
    ENTRIES,
    FINAL_CHECKPOINT,
    LOCK,
    MODEL_FOLDER,
    RECORD,
    REPORT,
    SWEEP,
    Run,
    holds_run,
    refuse_if_live,
    resume_command,
)

LISTING = ".tunefork-files.json"
# Where --overwrite keeps the old output until the new one is whole.
REPLACED = "replaced"

Kind = Literal["run", "sweep", "export", "split"]
# The names that each kind may write. The others replace their whole folder, so any name is theirs.
_RESERVED: dict[Kind, Collection[str]] = {"run": (*ENTRIES, REPLACED), "sweep": (SWEEP, REPORT, REPLACED)}
_TEMPORARY = re.compile(r"(^|/)\.[^/]*\.partial-[0-9a-f]{8}($|/)")


def _inside_folder(name: str) -> str:
    """Rejects a path outside the folder: the list may come from someone else, and decides what is deleted."""
    path = PurePosixPath(name)
    if path.is_absolute() or not path.parts or ".." in path.parts or "\\" in name or Path(name).drive:
        raise ValueError(f"{name} is outside the folder")
    return name


_Name = Annotated[str, AfterValidator(_inside_folder)]


class Listing(BaseModel):
    format: int = migration.FORMAT
    kind: Kind
    files: list[_Name] = []
    """Relative to the folder. A name that ends in a slash stands for a whole folder that a library fills."""
    parts: list[_Name] = []
    """Subfolders that are outputs themselves, with their own lists: a sweep's runs, and `replaced`."""
    made_from: list[str] = []
    """For an export, the paths of what it was made from, relative to the folder."""

    @property
    def entries(self) -> set[str]:
        """The files and folders directly in the folder, apart from `parts`."""
        return {name.partition("/")[0] for name in self.files}

    def has(self, name: str) -> bool:
        return name in self.files or any(f"{parent}/" in self.files for parent in PurePosixPath(name).parents)


def read_listing(folder: Path) -> Listing | None:
    """None for a folder that tunefork did not write."""
    try:
        if (folder / LISTING).is_file():
            return Listing.model_validate_json((folder / LISTING).read_bytes())
        found = migration.listing_of(folder) if folder.is_dir() else None
        return Listing.model_validate(found) if found else None
    except ValidationError:
        raise RefusedError(f"The list of files in {folder} is damaged. Choose another --out.") from None


class OutputFolder:
    """The folder of a run, a sweep, an export or a split. Hold the folder's lock before changing it."""

    def __init__(self, path: Path, kind: Kind) -> None:
        self.path, self.kind = path, kind

    def refuse_unfit(self, inputs: Collection[Path], overwrite: bool, new_parts: Collection[str] = ()) -> None:
        """Refuses a folder in which a new output would destroy an input, or a file that tunefork did not write."""
        path = self.path
        if blocker := next((each for each in (path, *path.parents) if each.exists() and not each.is_dir()), None):
            raise RefusedError(f"--out needs a folder, and {blocker} is a file.")
        _refuse_inside_an_output(path)
        self._refuse_inputs({each.resolve() for each in inputs})
        listing = read_listing(path)
        if listing and listing.kind != self.kind:
            raise RefusedError(
                f"{path} holds {_a(listing.kind)}, which {_a(self.kind)} would damage. Choose another --out."
            )
        if self.holds_output and not overwrite:
            is_unfinished = self.kind == "run" and holds_run(path) and not (path / MODEL_FOLDER).exists()
            going_on = f" It has not finished; go on with: {resume_command(Run(path))}" * is_unfinished
            raise RefusedError(
                f"{path} already holds {_a(self.kind)}. Choose another --out, or pass --overwrite to replace it."
                + going_on
            )
        self.refuse_foreign_files(new_parts)

    @property
    def holds_output(self) -> bool:
        """False also where a command was killed before it had written anything of worth."""
        if (listing := read_listing(self.path)) is None:
            return False
        of_a_run = RECORD, MODEL_FOLDER, EARLIER_MODELS, CHECKPOINTS, FINAL_CHECKPOINT
        names = {"run": of_a_run, "sweep": (SWEEP, *{*listing.parts} - {REPLACED})}.get(self.kind, ("",))
        return any((self.path / name).exists() for name in names)

    def refuse_foreign_files(self, new_parts: Collection[str] = (), in_parts: bool = True) -> None:
        """Files of others may stay beside an output, but not under a name that it writes."""
        listing = self._listing()
        reserved = {*_RESERVED.get(self.kind, ()), *listing.entries, *new_parts} - {*listing.parts}
        for entry in sorted(self.path.iterdir()) if self.path.is_dir() else ():
            is_reserved = entry.name in reserved or (self.kind not in _RESERVED and entry.name != LISTING)
            if is_reserved and (foreign := next(self._unlisted(entry, listing), None)):
                origin = "did not write" if listing.files else f"did not write or has no {LISTING} for"
                raise RefusedError(
                    f"{self.path} holds {foreign}, which tunefork {origin}, and {_a(self.kind)} needs its place. "
                    "Move it away, or choose another --out."
                )
        for part in self._parts() if in_parts else ():
            part.refuse_foreign_files()

    def claim(self, *names: str, parts: Iterable[str] = ()) -> None:
        """Adds to the list, before the files are written. So a kill never leaves an unlisted file of ours."""
        listing = self._listing()
        files, parts = sorted({*listing.files, *names}), sorted({*listing.parts, *parts})
        if (files, parts) != (listing.files, listing.parts) or not (self.path / LISTING).exists():
            self._save(listing.model_copy(update={"files": files, "parts": parts}))

    @contextmanager
    def writing(self, name: str, keep_old_as: str | None = None) -> Iterator[Path]:
        """Gives a free path. The file or folder that the block makes there then becomes `name`, whole."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_beside(path) as partial:
            yield partial
            if keep_old_as and path.exists():
                flush_all(partial)  # First, so that `name` is absent only for a moment.
                self.rename(name, keep_old_as)
            elif path.is_dir() and (foreign := next(self._unlisted(path, self._listing()), None)):
                raise FileExistsError(f"{foreign} is in the way, and tunefork did not write it")
            self.claim(*([f"{name}/{each}" for each in _files_in(partial)] if partial.is_dir() else [name]))
            publish(partial, path)

    def rename(self, old: str, new: str) -> None:
        """For a folder. If `new` is taken, a number is added to it."""
        free = next(name for name in (new, *(f"{new}.{n}" for n in range(2, 1000))) if not (self.path / name).exists())
        own = [name for name in self._listing().files if name.startswith(f"{old}/")]
        self.claim(*(free + name.removeprefix(old) for name in own))
        (self.path / free).parent.mkdir(exist_ok=True)
        (self.path / old).rename(self.path / free)
        self._forget(own)

    def remove(self, name: str) -> None:
        """Removes a folder such as a checkpoint. One that also holds a file of others stays whole."""
        path, listing = self.path / name, self._listing()
        if path.exists() and not any(self._unlisted(path, listing)):
            # Renamed first, so that a kill leaves no half of the folder under its name.
            with partial_beside(path) as doomed:
                path.rename(doomed)
            self._forget([each for each in listing.files if each.startswith(f"{name}/")])

    def set_aside(self) -> None:
        """Empties the folder for a new output. The old one waits in `replaced/` until `drop_replaced`."""
        listing = read_listing(self.path)
        if listing is None:
            return
        for part in self._parts():
            part._refuse_if_live()
        # If an earlier --overwrite did not finish, its partial output is deleted and `replaced/` is kept.
        is_abandoned = REPLACED in listing.parts or not (self.holds_output or (self.path / REPLACED).exists())
        if is_abandoned:
            self._delete(spare=REPLACED)
        else:
            self._move_to(self.path / REPLACED)
        has_old = (self.path / REPLACED).exists()
        self._save(Listing(kind=self.kind, parts=[REPLACED] * has_old))
        if has_old:
            say(f"The old {self.kind} stays in {self.path / REPLACED} until the new one has a model.")

    def drop_replaced(self) -> None:
        """Call it once the new output is whole."""
        if REPLACED in (listing := self._listing()).parts:
            OutputFolder(self.path / REPLACED, self.kind)._delete_with_list()
            self._save(listing.model_copy(update={"parts": [name for name in listing.parts if name != REPLACED]}))

    def restore_replaced(self) -> bool:
        """Gives up the new output, and puts the old one back. False if there is no old one."""
        if REPLACED not in self._listing().parts:
            return False
        self._delete(spare=REPLACED)
        old = OutputFolder(self.path / REPLACED, self.kind)
        old._move_to(self.path)
        old._delete_with_list()
        return True

    @contextmanager
    def writing_whole(self, made_from: Iterable[Path]) -> Iterator[Path]:
        """Gives an empty folder, which takes this one's place in one step if the block ends well."""
        with partial_beside(self.path) as partial:
            partial.mkdir()
            yield partial
            listing = Listing(kind=self.kind, files=_files_in(partial))
            for path in made_from:
                with suppress(ValueError):  # On Windows, a path on another drive has no relative form.
                    listing.made_from.append(os.path.relpath(path, self.path))
            (partial / LISTING).write_text(listing.model_dump_json(indent=1))
            flush_all(partial)
            self.refuse_foreign_files()  # One may have appeared meanwhile.
            publish(partial, self.path)

    def _listing(self) -> Listing:
        return read_listing(self.path) or Listing(kind=self.kind)

    def _save(self, listing: Listing) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.path / LISTING) as partial:
            partial.write_text(listing.model_dump_json(indent=1))

    def _forget(self, names: Collection[str]) -> None:
        listing = self._listing()
        self._save(listing.model_copy(update={"files": [name for name in listing.files if name not in names]}))

    def _parts(self) -> list["OutputFolder"]:
        names = (name for name in self._listing().parts if not (self.path / name).is_symlink())
        return [OutputFolder(self.path / name, self.kind if name == REPLACED else "run") for name in names]

    def _unlisted(self, path: Path, listing: Listing) -> Iterator[str]:
        """The files at or under `path` that are not on the list. A link is not followed."""
        name = path.relative_to(self.path).as_posix()
        if path.is_symlink() and name in listing.entries:
            return
        names = [f"{name}/{each}" for each in _files_in(path)] if path.is_dir() and not path.is_symlink() else [name]
        yield from (each for each in names if not listing.has(each) and not _TEMPORARY.search(each))

    def _refuse_inputs(self, inputs: Collection[Path]) -> None:
        folder = self.path.resolve()
        entries = [(folder / name).resolve() for name in self._listing().entries]
        for path in inputs:
            if path == folder or any(map(path.is_relative_to, entries)):
                raise _input_refusal(self.path, path)
        for part in self._parts():
            part._refuse_inputs(inputs)

    def _refuse_if_live(self) -> None:
        if self.kind == "run" and (self.path / LOCK).exists():
            refuse_if_live(self.path)

    def _entries_record_first(self) -> list[str]:
        """Without its record a folder holds no run, so a kill cannot leave a run that lacks some of its files."""
        return sorted(self._listing().entries, key=lambda name: name not in (RECORD, SWEEP))

    def _move_to(self, target: Path) -> None:
        """After a kill, a second call moves the rest."""
        listing = self._listing()
        self._save(listing)
        OutputFolder(target, self.kind)._save(listing)
        for name in self._entries_record_first():
            with suppress(FileNotFoundError):
                (self.path / name).rename(target / name)
        for part in self._parts():
            if read_listing(part.path):
                part._move_to(target / part.path.name)
                part._delete_with_list()

    def _delete(self, spare: str | None = None) -> None:
        listing = self._listing()
        for entry in (self.path / name for name in self._entries_record_first()):
            if not any(self._unlisted(entry, listing)):
                remove(entry)
            remove_partials(self.path, entry.name)
        for part in self._parts():
            if part.path.name != spare:
                part._delete_with_list()

    def _delete_with_list(self) -> None:
        self._delete()
        for name in (LISTING, LOCK):
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):  # It still holds files of others.
            self.path.rmdir()


class OutputFile:
    """A file that grows line by line, with a hidden record of its job beside it. The record marks the file as ours."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._record = path.with_name(f".{path.name}.tunefork")

    @property
    def is_empty(self) -> bool:
        return not self.path.exists() or not self.path.stat().st_size

    @property
    def record(self) -> str | None:
        return self._record.read_text(errors="replace") if self._record.is_file() else None

    @property
    def replacement(self) -> "OutputFile":
        """What --overwrite writes, until `take_replacement`."""
        return OutputFile(self.path.with_name(f".{self.path.name}.new"))

    def begin(self, record: str) -> None:
        self.path.write_bytes(b"")
        self.update_record(record)

    def update_record(self, record: str) -> None:
        with atomic_write(self._record) as partial:
            partial.write_text(record)

    def take_replacement(self) -> None:
        new = self.replacement
        self.update_record("")  # After a kill, the new lines must not pass for those of the old job.
        publish(new.path, self.path.resolve())
        new._record.replace(self._record)


def refuse_unfit_file(path: Path, inputs: Collection[Path], is_ours: Callable[[Path], bool], what: str) -> None:
    """For a command that writes one file, such as `a tunefork report`. An empty file is free."""
    if path.resolve() in {each.resolve() for each in inputs}:
        raise _input_refusal(path, path.resolve())
    if path.exists() and not path.is_file():
        raise RefusedError(f"--out needs an ordinary file, and {path} is none.")
    if path.exists() and path.stat().st_size and not is_ours(path):
        raise RefusedError(f"{path} exists, and is not {what}. Move it, or name another file.")
    _refuse_inside_an_output(path, allowed=(REPORT,))


def _refuse_inside_an_output(path: Path, allowed: Collection[str] = ()) -> None:
    for each in (path.resolve(), *path.resolve().parents):
        is_reserved = each.name in _RESERVED["run"] and each.name not in allowed
        if is_reserved and (listing := read_listing(each.parent)) and listing.kind == "run":
            raise RefusedError(f"{path} belongs to the run in {each.parent}. Choose another --out.")


def _input_refusal(out: Path, needed: Path) -> RefusedError:
    return RefusedError(
        f"Writing to {out} would replace {needed}, which this job reads or its model was made from. "
        "Choose another --out."
    )


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _a(kind: Kind) -> str:
    return f"an {kind}" if kind == "export" else f"a {kind}"
