from pathlib import Path

import pytest

from tunefork._core.files import atomic_write, remove_partials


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
