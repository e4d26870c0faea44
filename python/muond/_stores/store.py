"""The few calls that muond makes of a store, on names below one URL."""

import contextlib
import posixpath
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import fsspec

Item = TypeVar("Item")
Result = TypeVar("Result")


class Store:
    def __init__(self, url: str) -> None:
        self.url = url
        self.files: Any
        self.files, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self.root: str = root.rstrip("/")
        # The clients of object stores are asynchronous. Those of file servers, such as SFTP, need
        # their folders made, and may not be shared among threads.
        self._has_folders = not self.files.async_impl

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}".rstrip("/")

    def names_in(self, folder: str) -> list[str]:
        try:
            paths = self.files.ls(self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        own = self._path(folder).strip("/")
        return sorted(posixpath.basename(p.rstrip("/")) for p in paths if p.strip("/") != own)

    def sizes_in(self, folder: str) -> dict[str, int]:
        """Of its own files, by their names below the URL."""
        try:
            entries = self.files.ls(self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        files = (entry for entry in entries if entry["type"] == "file")
        return {f"{folder}/{posixpath.basename(file['name'])}": file["size"] for file in files}

    def has_files(self, folder: str) -> bool:
        return any(not path.endswith("/") for path in self.files.find(self._path(folder)))

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return bytes(self.files.cat_file(self._path(name)))
        return None

    def write(self, name: str, data: bytes) -> None:
        if self._has_folders:
            self.files.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)
        self.files.pipe_file(self._path(name), data)

    def remove(self, names: Iterable[str]) -> None:
        def remove_one(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self.files.rm_file(self._path(name))

        deque(self.each(remove_one, names), maxlen=0)

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """As `map`, with several calls under way at once, and only that many items in memory."""
        width = 1 if self._has_folders else 6
        with ThreadPoolExecutor(width) as pool:
            coming: deque[Future[Result]] = deque()
            for item in items:
                coming.append(pool.submit(work, item))
                if len(coming) > width:
                    yield coming.popleft().result()
            while coming:
                yield coming.popleft().result()
