"""Turns the files that users have into the token files that a worker reads."""


class TokenizeError(Exception):
    """Bad input, with its place."""
