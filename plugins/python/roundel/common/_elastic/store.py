"""The files of one state's commits; docs/elastic.md has their format.

Commits alternate between two slots, and renaming commit.json marks one as complete. Overwriting a
slot's old pages is several times as fast as filling a new file.
"""

import contextlib
import json
import mmap
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

from roundel import _native
from roundel.common._elastic.snapshot import Pieces

_FORMAT, _VERSION = "roundel.elastic", 2
_WRITEBACK_BYTES = 8 << 20


class CommitRecord(NamedTuple):
    number: int
    slot: int
    bytes: int
    crc32: int | None
    """None for a store in memory."""
    world: int = 0
    """The restart that wrote it. A dropped host may hold another commit with the same number."""

    @property
    def identity(self) -> tuple[int, int]:
        return self.number, self.world


def _checksum(pieces: Pieces) -> int:
    total = 0
    for piece in pieces:
        total = zlib.crc32(piece, total)
    return total


class Store:
    def __init__(self, folder: Path, is_durable: bool) -> None:
        self.folder, self._is_durable = folder, is_durable
        self._record = folder / "commit.json"
        self._mappings: dict[int, tuple[int, mmap.mmap]] = {}
        """For each slot in memory, its file's inode and its bytes."""

    def tables_in(self, slot: int) -> Path:
        return self.folder / f"slot{slot}.tables"

    def _data_in(self, slot: int) -> Path:
        return self.folder / f"slot{slot}.data"

    def open(self) -> CommitRecord | None:
        """Creates the folder if need be, and returns the record of the newest complete commit."""
        self.folder.mkdir(0o700, exist_ok=True)
        self._sync(self.folder.parent)
        if not self._record.exists():
            if self._data_in(1).exists():  # The first commit goes into slot 0.
                raise ValueError(f"{self.folder} is damaged: it has lost its commit.json")
            return None
        try:
            fields = json.loads(self._record.read_bytes())
            if fields["format"] == _FORMAT and fields["version"] in (1, _VERSION):
                record = CommitRecord(
                    **{key: fields[key] for key in CommitRecord._fields if key in fields}
                )
                if record.slot not in (0, 1) or min(record.number, record.bytes) < 0:
                    raise ValueError(record)
                return record
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{self._record} is damaged") from None
        raise ValueError(f"{self._record} is of a format that needs a newer Roundel")

    def read(self, record: CommitRecord) -> mmap.mmap:
        """Memory-maps the commit, since filling new memory is slow.

        The mapping stays valid through the next commit. The one after that reuses its slot.
        """
        path = self._data_in(record.slot)
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = mmap.mmap(file.fileno() if size else -1, size or 1, access=mmap.ACCESS_COPY)
        if size != record.bytes or (
            record.crc32 is not None and record.crc32 != _checksum([memoryview(data)])
        ):
            raise ValueError(f"{path} is damaged: its length or its checksum has changed")
        return data

    def write(self, identity: tuple[int, int], slot: int, pieces: Pieces) -> CommitRecord:
        number, world = identity
        crc32 = None
        if self._is_durable:
            crc32 = self._fill_on_disk(slot, pieces)
        else:
            self._fill_in_memory(slot, pieces)
        record = CommitRecord(number, slot, sum(map(len, pieces)), crc32, world)
        draft = self._record.with_suffix(".draft")
        with self._overwriting(draft) as file:
            fields = {"format": _FORMAT, "version": _VERSION, **record._asdict()}
            file.write(json.dumps(fields).encode())
        self._sync(self.folder)
        draft.replace(self._record)
        self._sync(self.folder)
        return record

    def _fill_on_disk(self, slot: int, pieces: Pieces) -> int:
        """Returns the checksum, which is computed while the disk works."""
        with ThreadPoolExecutor(1) as helper, self._overwriting(self._data_in(slot)) as file:
            checksum, waiting = helper.submit(_checksum, pieces), 0
            for piece in pieces:
                for start in range(0, len(piece), _WRITEBACK_BYTES):
                    waiting += file.write(piece[start : start + _WRITEBACK_BYTES])
                    if waiting >= _WRITEBACK_BYTES:
                        _native.start_writeback(file.fileno())
                        waiting = 0
        return checksum.result()

    def _fill_in_memory(self, slot: int, pieces: Pieces) -> None:
        with memoryview(self._mapped(slot, sum(map(len, pieces)))) as data:
            end = 0
            for piece in pieces:
                _native.copy_past_cache(data[end : end + len(piece)], piece)
                end += len(piece)

    def _mapped(self, slot: int, size: int) -> mmap.mmap:
        """Memory-maps the slot's file. The mapping is reused, which is faster than file writes."""
        with open(os.open(self._data_in(slot), os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            status = os.fstat(file.fileno())
            # Allocate now, so that a full disk is an error and not SIGBUS.
            if size > status.st_size:
                os.posix_fallocate(file.fileno(), status.st_size, size - status.st_size)
            inode, mapping = self._mappings.get(slot, (None, None))
            if mapping is None or inode != status.st_ino:
                mapping = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
                self._mappings[slot] = status.st_ino, mapping
        mapping.resize(size)
        return mapping

    @contextlib.contextmanager
    def _overwriting(self, path: Path) -> Iterator[BinaryIO]:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            yield file
            file.truncate()
            if self._is_durable:
                os.fsync(file.fileno())

    def _sync(self, folder: Path) -> None:
        if self._is_durable:
            descriptor = os.open(folder, os.O_RDONLY)
            with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
                os.fsync(descriptor)
            os.close(descriptor)
