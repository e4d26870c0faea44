"""The DeePMD-kit releases whose trainers this package fits, and what it refuses of theirs."""

from importlib import metadata

SUPPORTED = ("3.2.0",)


def objection() -> str | None:
    """Why the installed DeePMD-kit will not do, if so. The subclasses here rely on its insides."""
    try:
        found = metadata.version("deepmd-kit")
    except metadata.PackageNotFoundError:
        found = None
    if found in SUPPORTED:
        return None
    return (
        f"muond's HybridMuon needs deepmd-kit {' or '.join(SUPPORTED)}, "
        f"and {f'this is {found}' if found else 'none is installed'}; "
        f"run `pip install deepmd-kit=={SUPPORTED[-1]}`"
    )


def no_state_in(checkpoint: str) -> ValueError:
    return ValueError(
        f"{checkpoint} has no state of muond's HybridMuon to restart from; "
        "--init-model starts a new run from its weights"
    )
