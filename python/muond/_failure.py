"""How a helper tells the daemon why it failed. common/process/failure.cpp reads the line."""

import json
import sys
from typing import NoReturn


def fail(message: str, key: str = "") -> NoReturn:
    """Ends the process. With `key`, the job's value of that key is to blame."""
    text = message.encode(errors="replace").decode()
    failure = {"message": text, "cause": "INVALID" if key else "REFUSED", "key": key}
    sys.exit("muond failure: " + json.dumps(failure))
