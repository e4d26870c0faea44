"""Weights & Biases. A server tells a resumed run which step comes next.

Offline there is none to ask, and a killed process leaves a log that is cut anywhere. So a run's
folder is written anew each time that it is opened, and takes the place of the earlier one.
"""

import os
import shutil
from pathlib import Path

from muond._trackers import Step, facts
from muond.client.tables import state
from muond.v1.run_pb2 import Run

# The helper's own process, folder and machine say nothing of the run.
_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "silent": True,
    "symlink": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class Tracker:
    @staticmethod
    def problem() -> str | None:
        return "WANDB_MODE is disabled" if os.environ.get("WANDB_MODE") == "disabled" else None

    def __init__(self, run: Run, home: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            id=f"muond-{run.id}",
            name=run.name,
            group=f"sweep-{run.sweep.id}" if run.sweep.id else None,
            project=os.environ.get("WANDB_PROJECT") or "muond",
            dir=os.environ.get("WANDB_DIR") or home,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(**_SETTINGS),
        )
        self._next_step: int = self._run.step
        folder = Path(self._run.dir).parent
        self.url = str(folder) if self._run.offline else str(self._run.url)
        for earlier in folder.parent.glob(f"offline-run-*-{self._run.id}"):
            if self._run.offline and earlier != folder:
                shutil.rmtree(earlier)

    def describe(self, run: Run) -> None:
        self._run.config.update(facts.job_of(run), allow_val_change=True)
        self._run.summary.update(facts.standing_of(run))

    def send(self, steps: list[Step]) -> None:
        for step in steps:
            if step.number >= self._next_step:
                self._run.log(step.values, step=step.number, commit=True)
                self._next_step = step.number + 1

    def end(self, run: Run) -> None:
        self.describe(run)
        self._run.finish(exit_code=int(state(run) in ("failed", "cancelled")))

    def abandon(self) -> None:
        self._run.finish(exit_code=1)
