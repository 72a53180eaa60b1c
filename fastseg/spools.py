"""Temporary files for data that may exceed the memory limit."""

import io
import pickle
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from fastseg.errors import ExecutionError

Item = TypeVar("Item")
_MAX_BUFFERED_BYTES = 1 << 22


class SpoolFile:
    """A file that several threads write and read."""

    def __init__(self, file: io.BufferedIOBase | tempfile.SpooledTemporaryFile[bytes]) -> None:
        self._file, self._lock, self._size = file, threading.Lock(), 0

    @classmethod
    def create_temporary(cls, is_buffered: bool = True) -> Self:
        """Return one that is deleted with the object. A buffered one is in memory while small."""
        file = tempfile.SpooledTemporaryFile(_MAX_BUFFERED_BYTES, prefix="fastseg-")  # noqa: SIM115
        if not is_buffered:
            with _translate_write_error():
                file.rollover()
        weakref.finalize(spool_file := cls(file), file.close)
        return spool_file

    def reserve_bytes(self, size: int) -> int:
        """Return the offset of `size` bytes that no other caller writes."""
        with self._lock:
            self._size += size
            return self._size - size

    def write_bytes(self, offset: int, data: bytes | memoryview) -> None:
        with self._lock, _translate_write_error():
            self._file.seek(offset)
            self._file.write(data)
            self._file.flush()

    def read_bytes(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """What lies beyond the end of the file stays as it is in `buffer`."""
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(buffer)

    def write_object(self, value: object) -> int:
        """Append its pickle, which copies no array in memory, and return the offset."""
        with self._lock, _translate_write_error():
            self._file.seek(offset := self._size)
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
            self._size = self._file.tell()
        return offset

    def read_object(self, offset: int) -> Any:
        with self._lock:
            self._file.seek(offset)
            return pickle.load(self._file)


@contextmanager
def _translate_write_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExecutionError(
            f"A temporary file in {tempfile.gettempdir()} cannot be written ({error})."
            " Set TMPDIR to a directory with more free space."
        ) from error


class LazyList(Sequence[Item]):
    """The results of `read_item` for `numbers`, read on each access. It pickles as a list."""

    def __init__(self, read_item: Callable[[int], Item], numbers: Sequence[int]) -> None:
        self._read_item, self._numbers = read_item, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyList(self._read_item, self._numbers[index])
        return self._read_item(self._numbers[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._read_item, self._numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class SpooledList(LazyList[Item]):
    """An append-only list in a temporary file, which several lists may share."""

    def __init__(self, items: Iterable[Item] = (), spool_file: SpoolFile | None = None) -> None:
        self._spool_file, self._offsets = spool_file or SpoolFile.create_temporary(), array("q")
        super().__init__(self._spool_file.read_object, self._offsets)
        self.extend(items)

    def append(self, item: Item) -> None:
        self._offsets.append(self._spool_file.write_object(item))

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            self.append(item)
