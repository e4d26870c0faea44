"""A backup in a store, as server/runs/backup/place.h asks for it.

A run's copy is an index and the parts that it names. The index is written last, under a new name,
and what it replaces is removed only afterwards. So no write needs to be atomic, and no rename.
"""

import functools
import itertools
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any, TypedDict

from google.protobuf import json_format

from muond._helper import Progress, cause_of
from muond._stores import StoreError, parts
from muond._stores.parts import Entry, Sender
from muond._stores.store import Store
from muond.v1.backup_pb2 import BackupResult, BackupWork, RunCopy

_FORMAT, _MARK = 1, "store.json"
_INDEX = re.compile(r"runs/[^/]+/copy-(\d{10})-[0-9a-f]+\.json")
_DATA_PART = re.compile(r"files/([0-9a-f]{32}-\d+)\.\d+")
_CHECKPOINTS = ("checkpoints/", "origin/")


class Index(TypedDict):
    # A RunCopy.
    copy: dict[str, Any]
    folders: list[str]
    files: dict[str, Entry]


def _copy_in(index: Index) -> RunCopy:
    copy: RunCopy = json_format.ParseDict(index["copy"], RunCopy(), ignore_unknown_fields=True)
    return copy


def _is_same(entry: Entry | None, path: Path) -> bool:
    if entry is None or not path.is_file():
        return False
    status = path.stat()
    return (entry["bytes"], entry["modified_ns"]) == (status.st_size, status.st_mtime_ns)


def _sync_folders(root: Path) -> None:
    for folder, _, _ in os.walk(root):
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class Backup:
    def __init__(self, url: str, progress: Progress) -> None:
        self._store, self._progress = Store(url), progress
        self.result = BackupResult()
        mark = self._store.read(_MARK)
        self._is_marked = bool(mark)
        if mark and (found := json.loads(mark)["format_version"]) > _FORMAT:
            raise StoreError(
                f"{url} has backup format {found}, newer than the format {_FORMAT} that this muond "
                "knows; upgrade muond to open it"
            )
        for name in [] if mark else self._store.names_in(""):
            # Some servers keep the folders of a backup that has been removed.
            if name != _MARK and (name not in ("files", "runs") or self._store.has_files(name)):
                raise StoreError(f"{url} has {name!r}, and is no backup; add a name to the URL")

    def _indexes(self, run: str) -> list[str]:
        """The newest first."""
        names = (f"runs/{run}/{name}" for name in self._store.names_in(f"runs/{run}"))
        return sorted(filter(_INDEX.fullmatch, names), reverse=True)

    def _index(self, run: str) -> Index | None:
        return self._newest_of(run, self._indexes(run))

    def _newest_of(self, run: str, names: list[str]) -> Index | None:
        """One that is cut short was never committed. One that has gone has a successor."""
        for name in names:
            text = self._store.read(name)
            if text is None:
                if self._indexes(run) == names:
                    raise StoreError(f"{self._store.url} lists {name}, and does not give it")
                return self._index(run)
            try:
                index: Index = json.loads(text)
                return index
            except ValueError:
                continue
        return None

    def copies(self, runs: list[str]) -> list[RunCopy]:
        present = [run for run in self._store.names_in("runs") if not run.startswith(".")]
        chosen = sorted(set(present) & set(runs)) if runs else present
        copies = []
        for run, index in zip(chosen, self._store.each(self._index, chosen), strict=True):
            if index and index["copy"]["id"] == run:
                copies.append(_copy_in(index))
            elif self._indexes(run):
                self.result.failures[run] = "its index in the backup is damaged"
        return copies

    def put(self, work: BackupWork.PutAll) -> None:
        if not self._is_marked:
            self._store.write(_MARK, json.dumps({"format_version": _FORMAT}).encode())
        data = Sender(self._store, "files", self._progress)
        for run in work.runs:
            try:
                data.send(itertools.chain.from_iterable(map(data.cut_data, run.files)), "data")
                self.result.lacking.extend(f.name for f in run.files if not data.has_data(f.name))
                self._put_run(run)
            except (OSError, StoreError) as error:
                # Trouble with the store itself would meet each of the other runs too.
                if isinstance(error, OSError) and not os.path.isabs(error.filename or ""):
                    raise
                self.result.failures[run.copy.id] = cause_of(error)
        self.result.copied_bytes += data.sent_bytes

    def _put_run(self, work: BackupWork.Put) -> None:
        run, root = work.copy.id, Path(work.folder)
        earlier_names = self._indexes(run)
        earlier = self._newest_of(run, earlier_names)
        sender = Sender(self._store, f"runs/{run}/parts", self._progress)
        index = Index(copy=json_format.MessageToDict(work.copy), folders=[], files={})
        pieces = []
        for path in sorted(root.rglob("*")):
            name = str(path.relative_to(root))
            entry = earlier["files"].get(name) if earlier else None
            if path.is_dir():
                index["folders"].append(name)
            elif entry and _is_same(entry, path) and sender.has(entry["parts"]):
                index["files"][name] = entry
            else:
                is_fixed = name.startswith(_CHECKPOINTS)
                entry = index["files"][name] = Entry(bytes=0, modified_ns=0, parts=[])
                part_bytes = parts.PART_BYTES if is_fixed else parts.GROWING_PART_BYTES
                pieces.append(sender.cut(path, part_bytes, entry))
        sender.send(itertools.chain.from_iterable(pieces), f"run {run}")
        self.result.copied_bytes += sender.sent_bytes

        needed = {part for entry in index["files"].values() for part in entry["parts"]}
        if not Sender(self._store, f"runs/{run}/parts", self._progress).has(needed):
            raise StoreError("some of its parts have gone; does another daemon copy it too?")
        if index != earlier or len(earlier_names) > 1:
            numbers = (int(found[1]) for name in earlier_names if (found := _INDEX.match(name)))
            name = f"runs/{run}/copy-{max(numbers, default=0) + 1:010}-{secrets.token_hex(4)}.json"
            self._store.write(name, json.dumps(index).encode())
            self._store.remove(earlier_names)
        self._store.remove(set(sender.sizes) - {f"runs/{run}/parts/{part}" for part in needed})

    def get(self, work: BackupWork.Get) -> None:
        for run in work.runs:
            try:
                self._get_run(run, Path(work.folder, "runs", run))
            except StoreError as error:
                self.result.failures[run] = str(error)
        for name in work.files:
            to = Path(work.folder, "files", name)
            if not _DATA_PART.fullmatch(f"files/{name}.0") or to.exists():
                continue
            self._progress.tell_often("copying the runs' data")
            if not parts.assemble(
                to, self._store.each(self._store.read, parts.parts_of_data(name))
            ):
                self.result.lacking.append(name)
        _sync_folders(Path(work.folder))

    def _read_part(self, run: str, name: str) -> bytes | None:
        part = self._store.read(f"runs/{run}/parts/{name}")
        return part if part is not None and parts.name_of(part) == name else None

    def _get_run(self, run: str, root: Path) -> None:
        index = self._index(run)
        if index is None:
            raise StoreError("it has gone from the backup")
        names = {*index["folders"], *index["files"]}
        if any({"", ".", ".."} & set(name.split("/")) for name in names):
            raise StoreError("its index is damaged")
        for path in sorted(root.rglob("*"), reverse=True):
            name = str(path.relative_to(root))
            if name not in names or not (path.is_dir() or _is_same(index["files"][name], path)):
                path.rmdir() if path.is_dir() else path.unlink()
        for name in ("", *index["folders"]):
            (root / name).mkdir(parents=True, exist_ok=True)
        for name, entry in index["files"].items():
            self._progress.tell_often(f"copying run {run}: {name}")
            read = self._store.each(functools.partial(self._read_part, run), entry["parts"])
            if (root / name).exists() or parts.assemble(root / name, read, entry["modified_ns"]):
                continue
            if self._index(run) != index:
                return self._get_run(run, root)
            # The daemon finds such a checkpoint damaged, and the run goes on from another.
            if not name.startswith("checkpoints/"):
                raise StoreError(f"the backup's copy of its {name} is damaged")

    def remove(self, work: BackupWork.Remove) -> None:
        for run in work.runs:
            self._store.remove(self._indexes(run))
        # This comes first, so that what another daemon adds meanwhile is not taken for unread.
        data = self._store.sizes_in("files")
        read = {name for copy in self.copies([]) for name in copy.files}
        for run in work.runs:
            self._store.remove(self._store.sizes_in(f"runs/{run}/parts"))
        if self.result.failures:
            raise StoreError(
                f"the index of run {min(self.result.failures)} is damaged; no data goes"
            )
        found = filter(None, map(_DATA_PART.fullmatch, data))
        self._store.remove(part[0] for part in found if part[1] not in read)


def do(work: BackupWork, progress: Progress) -> BackupResult:
    backup = Backup(work.url, progress)
    if work.HasField("list"):
        backup.result.copies.extend(backup.copies([*work.list.runs]))
    elif work.HasField("put"):
        backup.put(work.put)
    elif work.HasField("get"):
        backup.get(work.get)
    else:
        backup.remove(work.remove)
    return backup.result
