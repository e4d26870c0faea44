"""The package's exceptions."""


class MuondError(Exception):
    """A refused or failed call. `code` is its gRPC status, such as "INVALID_ARGUMENT"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class ExportError(Exception):
    """The module cannot be exported, for the reason given."""
