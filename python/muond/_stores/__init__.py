"""Backups in object stores, and data from them, through fsspec."""


class StoreError(Exception):
    """Its text is whole, and has no credential."""
