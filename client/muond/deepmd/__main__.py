"""python -m muond.deepmd: `dp`, with muond's optimizer on PyTorch too."""

import sys

from muond.deepmd._release import objection


def main() -> None:
    if why := objection():
        sys.exit(why)
    from muond.deepmd import _plugin

    _plugin.extend("pytorch", "muond.deepmd._pt")

    # Only now, as it reads the table of back ends on import.
    import deepmd.main

    deepmd.main.main()


if __name__ == "__main__":
    main()
