"""Copies a job's data from a URL into the daemon's cache, once for each version of it."""

import hashlib
import json
import os
import posixpath
import re
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from muond._cache import filling, using
from muond._helper import Progress
from muond._stores import StoreError
from muond._stores.store import Store

# What the stores call the fact that changes with a file's contents.
_VERSIONS = ("etag", "generation", "blob_id", "content-md5", "last_modified", "mtime")
Listing = dict[str, dict[str, Any]]


def _info(store: Store, path: str) -> Listing:
    try:
        found = store.files.info(path)
    except FileNotFoundError as error:
        # Over HTTP, fsspec gives this for a server that cannot be reached too.
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        return {}
    return {path: found}


def _find(store: Store) -> tuple[str, Listing]:
    """The file that the URL names or the folder that holds its matches, and the files to copy."""
    path = store.root
    named = _info(store, path)
    if not named and (wild := re.search(r"[*?[]", path)):
        found: Listing = store.files.glob(path, detail=True)
        for match in [name for name, info in found.items() if info["type"] == "directory"]:
            found |= store.files.find(match, detail=True)
        return path[: wild.start()].rpartition("/")[0], found
    if named and named[path]["type"] == "directory":
        return path, store.files.find(path, detail=True)
    # Either file of a Megatron pair names the pair, and so does the prefix that they share.
    stem, suffix = posixpath.splitext(path) if named else (path, ".idx")
    if suffix in (".bin", ".idx") and (index := _info(store, f"{stem}.idx")):
        return f"{stem}.idx", index | _info(store, f"{stem}.bin")
    return path, named


def _version_of(info: dict[str, Any]) -> list[object]:
    """A file whose store gives it no version is taken to be new each time."""
    told = [str(value) for key, value in sorted(info.items()) if key.lower() in _VERSIONS and value]
    return [info["size"], told or secrets.token_hex()]


def _copy(store: Store, path: str, info: dict[str, Any], to: Path, progress: Progress) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    progress.tell_often(f"downloading {to.name}")
    store.files.get_file(path, str(to))
    with to.open("rb") as file:
        os.fsync(file.fileno())
    # A server may unpack what it sends, so only a shorter file is suspect.
    if to.stat().st_size < (info["size"] or 0):
        raise StoreError(f"{store.url}: only a part of {to.name} came; try again")


def fetch(url: str, cache: Path, progress: Progress) -> Path:
    """The copy, which is a file or a folder right within an entry of the cache."""
    store = Store(url)
    top, found = _find(store)
    above = posixpath.dirname(top)
    spelled = unquote if url.startswith("http") else str
    files = {
        spelled(path[len(above) :].lstrip("/")): (path, info)
        for path, info in sorted(found.items())
        if info["type"] == "file" and not path.endswith("/")
    }
    if not files:
        raise StoreError(f"there is no file at {url}")
    for name, (_, info) in files.items():
        if info.get("mimetype") == "text/html" and not name.endswith((".html", ".htm")):
            raise StoreError(
                f"{url} gives a web page; name the files, or a glob such as FOLDER/*.txt"
            )
        if {"", ".", ".."} & set(name.split("/")):
            raise StoreError(f"{url} has {name!r}, which cannot be a file's path")
    versions = [[name, _version_of(info)] for name, (_, info) in files.items()]
    entry = cache / hashlib.sha256(json.dumps([url, versions]).encode()).hexdigest()[:32]
    with using(entry):
        if not all((entry / name).is_file() for name in files):
            with filling(entry) as staging:
                for name, (path, info) in files.items():
                    _copy(store, path, info, staging / name, progress)
    return entry / spelled(posixpath.basename(top))
