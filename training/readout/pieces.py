"""A sequence that may not fit in memory."""

import pickle
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from tempfile import TemporaryFile
from typing import Generic, TypeVar

T = TypeVar("T")


class Pieces(Generic[T]):
    """Holds the first piece, and writes the rest to a file that has no name, so nothing outlives the process."""

    def __init__(self, pieces: Iterable[T]) -> None:
        rest = iter(pieces)
        self.first, self.starts = list(islice(rest, 1)), []
        self.file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        for piece in rest:
            self.starts.append(self.file.tell())
            pickle.dump(piece, self.file)

    def __iter__(self) -> Iterator[T]:
        yield from self.first
        for start in self.starts:
            self.file.seek(start)
            yield pickle.load(self.file)
