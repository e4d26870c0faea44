"""python -m muond tokenize."""

import argparse
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m muond")
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "tokenize",
        help="turn text or conversations into tokens, as a job with data.tokenizer does",
        epilog="example: python -m muond tokenize chats.jsonl --tokenizer my-model --output tokens",
    )
    command.add_argument(
        "files", nargs="+", type=Path, help="text, JSON Lines, JSON or Parquet, or folders of them"
    )
    command.add_argument(
        "--tokenizer", required=True, help="a tokenizer.json, its folder, or a name on the Hub"
    )
    command.add_argument(
        "--output",
        "-o",
        type=Path,
        help="a new folder, for a job's data.train (default: the cache, where a job finds them)",
    )
    command.add_argument("--field", help="the key of a record's text, if it is not text")
    command.add_argument("--chat-template", type=Path, help="instead of the tokenizer's own")
    command.add_argument(
        "--no-bos", dest="bos", action="store_false", help="leave out the token before each text"
    )
    command.add_argument(
        "--separator", help="the token after each document (default: the tokenizer's eos_token)"
    )
    command.add_argument(
        "--shard-tokens", type=int, default=100_000_000, help="default: 100 million"
    )
    arguments = parser.parse_args()
    if not 0 < arguments.shard_tokens < 2**31:
        command.error("--shard-tokens must be from 1 to 2^31 - 1")

    try:
        from muond._tokenize import command as tokenize

        try:
            tokenize.run(arguments)
        except (tokenize.TokenizeError, OSError) as error:
            parser.exit(2, f"tokenize: {error}\n")
    except ImportError as error:
        parser.exit(1, f"{error}; run `pip install 'muond[tokenize]'`\n")


if __name__ == "__main__":
    main()
