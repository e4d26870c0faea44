"""The daemon's helper for stores. proto/muond/v1/helper.proto has its request."""

import os
import sys
from pathlib import Path

from muond._failure import fail
from muond._helper import Progress, cause_of
from muond._lifetime import die_with_parent
from muond._stores import StoreError
from muond.v1.helper_pb2 import HelperReply, HelperRequest


def _answer(request: HelperRequest, progress: Progress) -> HelperReply:
    from muond._stores import backup, downloads

    if request.HasField("fetch"):
        path = downloads.fetch(request.fetch.url, Path(request.fetch.cache), progress)
        return HelperReply(fetched=str(path))
    return HelperReply(backup=backup.do(request.backup, progress))


def main(folder: Path) -> None:
    die_with_parent()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    request = HelperRequest.FromString((folder / "request.pb").read_bytes())
    url, key = request.fetch.url or request.backup.url, request.fetch.key
    try:
        (folder / "reply.pb").write_bytes(_answer(request, Progress(folder)).SerializeToString())
        return
    except StoreError as error:
        problem = str(error)
    except ImportError as error:
        extra = "s3" if url.startswith("s3") else "stores"
        problem = f"{sys.executable} cannot open {url} ({cause_of(error)}); install muond[{extra}]"
    # Each store's client has errors of its own.
    except Exception as error:
        problem = f"cannot use {url}: {cause_of(error)}"
        if isinstance(error, PermissionError) or "credential" in problem.lower():
            problem += (
                ". The daemon has the variables that it was started with; after `muonctl "
                "shutdown`, the next one has your shell's"
            )
    fail(f"{key}: {problem}" if key else problem, key)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
