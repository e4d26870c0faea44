"""Downloads from the Hugging Face Hub, into that library's own cache."""

from pathlib import Path

from muond._tokenize import TokenizeError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = ["model.safetensors", "model-*.safetensors"]


def download(name: str, revision: str | None, with_weights: bool) -> Path:
    """The folder, whose name is the commit."""
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=_SMALL_FILES + _WEIGHTS * with_weights,
            ignore_patterns=["onnx/*", "original/*", "coreml/*"],
        )
    # The library passes on the errors of its HTTP client, which differs between its versions.
    except Exception as error:
        cause = " ".join(str(error).split())
        raise TokenizeError(
            f"{name} is no folder here, and cannot be downloaded from the Hub: {cause:.600}"
        ) from None
    return Path(str(folder))
