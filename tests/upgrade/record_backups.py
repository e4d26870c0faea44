"""Writes tests/data/backup-format-N. Run it once for each new format: record_backups.py N"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from support.daemon import ROOT, TINY_JOB, Daemon, changed, made_up_text
from support.s3 import S3

WORK = Path("/tmp/muond-backups")
SMALL = {"model.hidden_size": 8, "model.intermediate_size": 8, "model.num_hidden_layers": 1}


def main(target):
    (WORK / "s3").mkdir(parents=True)
    with contextlib.closing(S3(WORK / "s3")) as s3, contextlib.closing(Daemon(WORK)) as daemon:
        daemon.env |= s3.env
        (WORK / "text.txt").write_text(made_up_text(3000))
        keys = SMALL | {"name": "paused", "training.steps": 6, "training.stats_every": 0}
        run = daemon.train(changed(TINY_JOB, keys), "--until=3")
        daemon.ctl("backup", WORK / "folder")
        daemon.ctl("backup", "s3://bucket/store")
        needless = shutil.ignore_patterns("muond.*", "scratch")
        shutil.copytree(WORK / "folder", target / "folder", ignore=needless)
        s3.files.get("bucket/store", str(target / "store"), recursive=True)
        losses = [row["loss"] for row in daemon.metrics(daemon.resume(run))]
    expected = {"fingerprint": run["fingerprint"], "losses": losses}
    (target / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main(ROOT / f"tests/data/backup-format-{sys.argv[1]}")
