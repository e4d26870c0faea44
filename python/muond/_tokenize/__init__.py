"""Turns the files that users have into the token files that a worker reads."""

LONGEST_RECORD = 64 << 20


class TokenizeError(Exception):
    """Bad input, with its place."""
