"""python -m muond tokenize."""

import argparse
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m muond")
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "tokenize",
        help="turn text or JSON Lines into token shards",
        epilog="example: python -m muond tokenize books.txt --tokenizer my-model --output tokens",
    )
    command.add_argument(
        "files", nargs="+", type=Path, help="a text file is one document; a .jsonl has one per line"
    )
    command.add_argument(
        "--tokenizer", required=True, help="a tokenizer.json, its folder, or a name on the Hub"
    )
    command.add_argument(
        "--output", "-o", required=True, type=Path, help="a new folder, for a job's data.train"
    )
    command.add_argument(
        "--field", default="text", help="the key of the text in JSON Lines (default: text)"
    )
    command.add_argument(
        "--separator", help="the token after each document (default: the end of text)"
    )
    command.add_argument(
        "--shard-tokens", type=int, default=100_000_000, help="default: 100 million"
    )
    arguments = parser.parse_args()
    if not 0 < arguments.shard_tokens < 2**31:
        command.error("--shard-tokens must be from 1 to 2^31 - 1")

    try:
        from muond import tokenize
    except ImportError as error:
        parser.exit(1, f"{error}; run `pip install tokenizers numpy`\n")
    try:
        tokenizer = tokenize.load_tokenizer(arguments.tokenizer)
        separator = tokenize.find_separator(tokenizer, arguments.separator)
        pieces = tokenize.encode(arguments.files, tokenizer, separator, arguments.field)
        vocab_size = max(tokenizer.get_vocab().values()) + 1
        total = tokenize.write_shards(pieces, arguments.output, vocab_size, arguments.shard_tokens)
    except (tokenize.TokenizeError, OSError) as error:
        parser.exit(2, f"tokenize: {error}\n")
    print(f"{total} tokens in {arguments.output}; model.vocab_size must be at least {vocab_size}")


if __name__ == "__main__":
    main()
