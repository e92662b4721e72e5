"""Writes that are whole or absent, and that never replace a folder or a file which W2T did not write."""

import glob
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Its first line is the folder's kind. In a folder that is written whole, the other lines name W2T's own files.
MARKER = ".w2t"


@contextmanager
def atomic_file(path: str | Path) -> Iterator[Path]:
    """Yield a hidden neighbour of `path` to write, which replaces `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _neighbour(path, f"{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def check_folder(path: str | Path, kind: str) -> Path:
    """Refuse `path` unless it is new, empty, or a folder that W2T wrote for the same `kind` of output."""
    path = Path(path)
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file. Name a new or empty folder for the {kind}.")
    if path.exists() and any(entry.name != MARKER for entry in path.iterdir()) and _read_marker(path)[0] != kind:
        raise FileExistsError(f"{path} holds files, and w2t did not write it as a {kind}. Name a new or empty folder.")
    return path


def claim_folder(path: str | Path, kind: str) -> Path:
    """Create or reopen an output folder that is filled file by file."""
    path = check_folder(path, kind)
    path.mkdir(parents=True, exist_ok=True)
    if _read_marker(path)[0] != kind:
        (path / MARKER).write_text(kind, encoding="utf-8")
    return path


@contextmanager
def atomic_folder(path: str | Path, kind: str) -> Iterator[Path]:
    """Yield a fresh folder to fill, which replaces `path` if the block succeeds. Files that the user added stay."""
    path = Path(path).resolve()
    partial, previous = _neighbour(path, f"{os.getpid()}.partial"), _neighbour(path, "previous")
    _end_swap(path, previous)
    check_folder(path, kind)
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        if abandoned.name.rsplit(".", 2)[0] == f".{path.name}":
            remove_folder(abandoned)
    try:
        yield claim_folder(partial, kind)
        if _read_marker(partial)[0] != kind:
            raise FileExistsError(f"Another command began to write {path}, so this one stopped.")
        _write_marker(partial, kind, _list_files(partial))
        if path.exists():
            _refuse_clashes(path, partial)
            path.rename(previous)
        partial.rename(path)
    finally:
        _end_swap(path, previous)
        shutil.rmtree(partial, ignore_errors=True)


def move_files(source: Path, folder: Path, *, keystones: Collection[str]) -> None:
    """Replace W2T's files in `folder` with those of an `atomic_folder`. If it is cut short, call it again.

    The `keystones` go first and arrive last, so that a mixture never loads. `folder` itself is never renamed.
    """
    (kind, new), (_, old) = _read_marker(source), _read_marker(folder)
    if not kind:
        return
    _refuse_clashes(folder, source)
    _write_marker(folder, kind, old | new)
    waiting = _list_files(source)
    for name in sorted(old - new | waiting, key=lambda name: name not in keystones):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(waiting, key=lambda name: name in keystones):
        _move(source / name, folder / name)
    (source / MARKER).replace(folder / MARKER)


def remove_folder(path: Path) -> None:
    """It is renamed first, so that no half of it is ever left under its name."""
    discarded = _neighbour(path, "discarded")
    shutil.rmtree(discarded, ignore_errors=True)
    if path.is_dir():
        shutil.rmtree(path.rename(discarded))


def _end_swap(path: Path, previous: Path) -> None:
    """Undo a swap that stopped halfway, or carry the user's files over from the folder that was replaced."""
    if previous.exists() and not path.exists():
        previous.rename(path)
    elif previous.exists():
        _refuse_clashes(previous, path)
        for name in _users_files(previous):
            _move(previous / name, path / name)
    remove_folder(previous)


def _refuse_clashes(folder: Path, new: Path) -> None:
    if clashes := [name for name in _users_files(folder) if os.path.lexists(new / name)]:
        raise FileExistsError(f"w2t did not write {folder / min(clashes)}, and would replace it. Move it, and rerun.")


def _neighbour(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _move(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    file.replace(target)


def _list_files(folder: Path) -> set[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in files} - {MARKER}


def _users_files(folder: Path) -> set[str]:
    return _list_files(folder) - _read_marker(folder)[1]


def _read_marker(folder: Path) -> tuple[str, set[str]]:
    text = (folder / MARKER).read_text(encoding="utf-8") if (folder / MARKER).is_file() else ""
    kind, *names = text.split("\n")
    return kind, set(filter(None, names))


def _write_marker(folder: Path, kind: str, names: set[str]) -> None:
    write_text(folder / MARKER, "\n".join([kind, *sorted(names)]))
