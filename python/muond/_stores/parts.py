"""Moves files to and from a store in parts, each an object of its own.

A part that has arrived is never sent again, so a transfer that is cut short goes on where it was.
A multipart upload would leave pieces that no listing shows, and that are billed until they expire.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypedDict

from muond._helper import Progress
from muond._stores.store import Store
from muond.v1.backup_pb2 import BackupWork

# A file that grows sends its last part again, so those of a run's top folder have small parts.
PART_BYTES, GROWING_PART_BYTES = 16 << 20, 1 << 20


class Entry(TypedDict):
    """A file of a run's folder."""

    bytes: int
    modified_ns: int
    # Each is SHA256-BYTES.
    parts: list[str]


def name_of(part: bytes) -> str:
    return f"{hashlib.sha256(part).hexdigest()}-{len(part)}"


def size_of(name: str) -> int:
    return int(name.rpartition("-")[2])


def parts_of_data(name: str) -> dict[str, int]:
    """The sizes of the objects that hold a file from outside the runs' folders."""
    size = size_of(name)
    return {
        f"files/{name}.{number}": min(PART_BYTES, size - start)
        for number, start in enumerate(range(0, max(1, size), PART_BYTES))
    }


class Sender:
    """Knows which objects are whole in one folder of a store, and adds to them."""

    def __init__(self, store: Store, folder: str, progress: Progress) -> None:
        self._store, self._folder, self._progress = store, folder, progress
        self.sizes = store.sizes_in(folder)
        self.sent_bytes = 0

    def has(self, parts: Iterable[str]) -> bool:
        """A file server may show a part that is half written."""
        return all(self.sizes.get(f"{self._folder}/{part}") == size_of(part) for part in parts)

    def send(self, objects: Iterable[tuple[str, bytes]], about: str) -> None:
        def write(item: tuple[str, bytes]) -> tuple[str, int]:
            self._store.write(*item)
            return item[0], len(item[1])

        news = (item for item in objects if self.sizes.get(item[0]) != len(item[1]))
        for name, size in self._store.each(write, news):
            self.sizes[name] = size
            self.sent_bytes += size
            self._progress.tell_often(f"copying {about}: {self.sent_bytes / 1e6:.0f} MB")

    def cut(self, path: Path, part_bytes: int, entry: Entry) -> Iterator[tuple[str, bytes]]:
        """Fills in the entry as it reads, so that is right also of a file that grows meanwhile."""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            entry["modified_ns"] = status.st_mtime_ns
            while part := file.read(min(part_bytes, status.st_size - entry["bytes"])):
                entry["bytes"] += len(part)
                entry["parts"].append(name_of(part))
                yield f"{self._folder}/{entry['parts'][-1]}", part

    def has_data(self, name: str) -> bool:
        return all(self.sizes.get(part) == size for part, size in parts_of_data(name).items())

    def cut_data(self, given: BackupWork.File) -> Iterator[tuple[str, bytes]]:
        """The parts that are missing. It stops if the file is no longer what its name says."""
        if not given.path or self.has_data(given.name) or not os.path.isfile(given.path):
            return
        with open(given.path, "rb") as file:
            for number, (name, size) in enumerate(parts_of_data(given.name).items()):
                if self.sizes.get(name) == size:
                    continue
                file.seek(number * PART_BYTES)
                part = file.read(size)
                if os.fstat(file.fileno()).st_ctime_ns != given.changed_ns:
                    return
                yield name, part


def assemble(to: Path, parts: Iterable[bytes | None], modified_ns: int | None = None) -> bool:
    """The file appears whole, or if a part is missing not at all."""
    to.parent.mkdir(parents=True, exist_ok=True)
    partial = to.with_name(f".{hashlib.sha256(os.fsencode(to.name)).hexdigest()}.partial")
    with partial.open("wb") as file:
        for part in parts:
            if part is None:
                partial.unlink()
                return False
            file.write(part)
        file.flush()
        os.fsync(file.fileno())
    if modified_ns is not None:
        os.utime(partial, ns=(modified_ns, modified_ns))
    partial.replace(to)
    return True
