"""The census of routes: every architecture of timm, transformers and torchtitan against a trace.

./dev exec python benchmarks/census.py [PATTERN]. It fails if a fault has no stated exception.
"""

import re
import signal
import sys
import warnings
from collections import Counter, defaultdict

import transformers

from support import census, zoo

SECONDS_FOR_EACH = 60


def give_up(*_):
    raise TimeoutError


def main(pattern=""):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, give_up)
    totals, excepted, unexplained = defaultdict(Counter), Counter(), 0
    for name in filter(re.compile(pattern).search, zoo.names()):
        total = totals[name.partition("/")[0]]
        signal.alarm(SECONDS_FOR_EACH)
        try:
            counts, faults = census.examine(name)
        except Exception as error:
            print(f"not built or traced: {name}: {error!r:.120}", flush=True)
            total["not traced"] += 1
            continue
        finally:
            signal.alarm(0)
        total.update(counts, models=1)
        excepted.update(filter(None, faults.values()))
        wrong = [re.sub(r"\.\d+\.", ".*.", line) for line, why in faults.items() if not why]
        unexplained += len(wrong)
        for line in dict.fromkeys(wrong):
            print(f"FAULT {line}", flush=True)
    for library, total in totals.items():
        print(f"{library}: {dict(total)}")
    for why, count in excepted.most_common():
        print(f"{count} exceptions: {why}")
    sys.exit(f"{unexplained} faults" if unexplained else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
