"""Writes that are whole or absent, and that never replace a folder which W2T did not write."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MARKER = ".w2t"


@contextmanager
def atomic_file(path: str | Path) -> Iterator[Path]:
    """Yield a hidden neighbour of `path` to write, which replaces `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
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
    marker = path / MARKER
    is_ours = marker.is_file() and marker.read_text(encoding="utf-8") in (kind, "")
    if path.exists() and any(path.iterdir()) and not is_ours:
        raise FileExistsError(f"{path} holds files, and w2t did not write it as a {kind}. Name a new or empty folder.")
    return path


def claim_folder(path: str | Path, kind: str) -> Path:
    """Create or reopen an output folder that is filled file by file."""
    path = check_folder(path, kind)
    path.mkdir(parents=True, exist_ok=True)
    (path / MARKER).write_text(kind, encoding="utf-8")
    return path


@contextmanager
def atomic_folder(path: str | Path, kind: str) -> Iterator[Path]:
    """Yield a fresh folder to fill, which replaces `path` and all that it holds if the block succeeds."""
    path = check_folder(path, kind).resolve()
    partial, previous = (path.with_name(f".{path.name}.{stage}") for stage in ("partial", "previous"))
    shutil.rmtree(partial, ignore_errors=True)
    try:
        yield claim_folder(partial, kind)
        if path.exists():
            shutil.rmtree(previous, ignore_errors=True)
            path.rename(previous)
        partial.rename(path)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
