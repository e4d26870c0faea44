"""The command `python -m muond tokenize`."""

import argparse
import tempfile
from pathlib import Path

from tqdm import tqdm

from muond._home import home
from muond._tokenize import TokenizeError, hub
from muond._tokenize.cache import Cache, Source
from muond._tokenize.encoder import Encoder, Options
from muond._tokenize.pipeline import write_tokens
from muond._tokenize.records import list_files

__all__ = ["TokenizeError", "run"]


def run(arguments: argparse.Namespace) -> None:
    """Raises TokenizeError or OSError. An output folder appears only once it is whole."""
    files = list_files(map(str, arguments.files))
    tokenizer, folder = Path(arguments.tokenizer), arguments.output
    if folder and folder.exists() and any(folder.iterdir()):
        raise TokenizeError(
            f"{folder} is not empty, and a job would read all that is in it; give a new folder"
        )
    if not tokenizer.exists():
        tokenizer = hub.download(arguments.tokenizer, None, with_weights=False)
    options = Options(
        tokenizer, arguments.chat_template, arguments.field, arguments.bos, arguments.separator
    )
    sizes = {path: path.stat().st_size for path in files}
    shares = dict.fromkeys(files, 0.0)
    with tqdm(total=sum(sizes.values()), unit="B", unit_scale=True, delay=2, leave=False) as bar:

        def progress(path: Path, share: float) -> None:
            bar.update(max(0, share - shares[path]) * sizes[path])
            shares[path] = share

        if folder is None:
            home().mkdir(0o700, parents=True, exist_ok=True)
            folder, summary = Cache(home() / "tokens", options, progress).tokens_of(Source(files))
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (staging := Path(scratch, "tokens")).mkdir()
                encoder = Encoder(options)
                summary = write_tokens(files, encoder, staging, progress, arguments.shard_tokens)
                staging.replace(folder)
    print(
        f"{summary.tokens} tokens in {folder}; "
        f"model.vocab_size must be at least {summary.vocab_size}"
    )
