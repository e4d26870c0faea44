"""python -m muond.deepmd: `dp`, with muond's optimizer on PyTorch too, and `job` and `export`."""

import sys

import muond
from muond.deepmd._daemon import COMMANDS
from muond.deepmd._release import objection


def main() -> None:
    if why := objection():
        sys.exit(why)
    if command := COMMANDS.get("".join(sys.argv[1:2])):
        try:
            return command(sys.argv[2:])
        except (OSError, ValueError, NotImplementedError, muond.MuondError) as error:
            sys.exit(f"muond.deepmd: {error}")

    from muond.deepmd import _plugin

    _plugin.extend("pytorch", "muond.deepmd._pt")

    # Only now, as it reads the table of back ends on import.
    import deepmd.main

    deepmd.main.main()


if __name__ == "__main__":
    main()
