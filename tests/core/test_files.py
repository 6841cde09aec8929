import errno
import os
from pathlib import Path

import pytest

from tunefork._core import files
from tunefork._core.files import atomic_write, remove_partials


@pytest.fixture(autouse=True)
def _in_two_renames(monkeypatch):
    """As on a system that cannot exchange two folders in one step, which is the harder case."""
    monkeypatch.setattr(files, "_exchange", lambda *_: False)


def write_folder(folder, text):
    folder.mkdir()
    (folder / f"{text}.txt").write_text(text)


def contents(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_file_changes_only_when_the_block_ends(tmp_path):
    path = tmp_path / "a"
    path.write_text("old")
    with atomic_write(path) as one, atomic_write(path) as other:
        one.write_text("one")
        other.write_text("other")
        assert path.read_text() == "old"
    assert (path.read_text(), contents(tmp_path)) == ("one", ["a"])


def test_a_folder_replaces_the_old_one_whole(tmp_path):
    write_folder(tmp_path / "a", "old")
    with atomic_write(tmp_path / "a") as partial:
        write_folder(partial, "new")
    assert contents(tmp_path) == ["a", "a/new.txt"]


@pytest.mark.parametrize("when", ["writing", "renaming"])
def test_a_failure_leaves_the_old_folder_and_nothing_else(when, tmp_path, monkeypatch):
    write_folder(tmp_path / "a", "old")
    rename = Path.rename

    def failing_rename(path, target):
        if (path / "new.txt").exists():
            raise KeyboardInterrupt
        return rename(path, target)

    def write():
        with atomic_write(tmp_path / "a") as partial:
            write_folder(partial, "new")
            if when == "writing":
                raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", failing_rename)
    with pytest.raises(KeyboardInterrupt):
        write()
    assert contents(tmp_path) == ["a", "a/old.txt"]


def test_only_the_named_files_leftovers_are_cleared(tmp_path):
    for name in (".model.partial", ".model.partial-1234abcd", ".merged.partial-1234abcd", "model"):
        (tmp_path / name).mkdir()
    remove_partials(tmp_path, "model")
    assert contents(tmp_path) == [".merged.partial-1234abcd", "model"]


@pytest.mark.parametrize(("renames", "left"), [(1, "a/old.txt"), (2, "a/new.txt")])
def test_ctrl_c_just_after_either_rename_leaves_one_whole_folder(renames, left, tmp_path, monkeypatch):
    write_folder(tmp_path / "a", "old")
    rename, done = Path.rename, []

    def interrupted_rename(path, target):
        done.append(rename(path, target))
        if len(done) == renames:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted_rename)
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a") as partial:
        write_folder(partial, "new")
    assert contents(tmp_path) == ["a", left]


def test_the_old_folder_survives_a_disk_that_cannot_put_it_back(tmp_path, monkeypatch):
    write_folder(tmp_path / "a", "old")
    rename = Path.rename

    def failing_rename(path, target):
        if target.name == "a":
            raise OSError(errno.EIO, "Input/output error")
        rename(path, target)

    monkeypatch.setattr(Path, "rename", failing_rename)
    with pytest.raises(OSError, match="Input/output"), atomic_write(tmp_path / "a") as partial:
        write_folder(partial, "new")
    assert [path.name for path in tmp_path.rglob("*.txt")] == ["old.txt"]


def test_a_folder_that_cannot_be_flushed_can_still_be_written_to(tmp_path, monkeypatch):
    open_path = os.open

    def refusing_folders(path, *others):
        if Path(path).is_dir():
            raise PermissionError(errno.EACCES, "Permission denied")
        return open_path(path, *others)

    monkeypatch.setattr(os, "open", refusing_folders)
    with atomic_write(tmp_path / "a") as partial:
        partial.write_text("new")
    assert (tmp_path / "a").read_text() == "new"
