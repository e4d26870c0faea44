"""Downloads from the Hugging Face Hub, into that library's own cache."""

import json
from pathlib import Path

from muond._tokenize import TokenizeError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_OTHER_FORMATS = ["onnx/*", "original/*", "coreml/*"]


def _weights_in(folder: Path) -> list[str]:
    """As transformers chooses them: the single file, or else the shards that the index names."""
    index = folder / "model.safetensors.index.json"
    shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else []
    return ["model.safetensors", "adapter_model.safetensors", *sorted(set(shards))]


def download(name: str, revision: str | None, with_weights: bool) -> Path:
    """The folder, whose name is the commit."""
    import huggingface_hub

    def fetch(patterns: list[str]) -> Path:
        found = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS
        )
        return Path(str(found))

    try:
        folder, chosen_in = fetch(_SMALL_FILES), None
        # The branch may move on between two downloads.
        while with_weights and folder != chosen_in:
            folder, chosen_in = fetch(_SMALL_FILES + _weights_in(folder)), folder
        return folder
    # The library passes on the errors of its HTTP client, which differs between its versions.
    except Exception as error:
        cause = " ".join(str(error).split())
        raise TokenizeError(
            f"{name} is no folder here, and cannot be downloaded from the Hub: {cause:.600}"
        ) from None
