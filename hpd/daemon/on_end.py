"""Runs a study's `on_end` command. A crash may repeat it, but never leaves it out."""

import contextlib
import fcntl
import json
import os
import subprocess

import anyio

from hpd.daemon.disk_quotas import DiskShares
from hpd.daemon.engine import Engine
from hpd.daemon.lookup import by_id
from hpd.model.actions import SetOnEndOwed
from hpd.model.events import OnEndRan
from hpd.model.phase import Completed
from hpd.model.study import Study
from hpd.scheduler import checkpoint_scores


class OnEnd:
    def __init__(self, engine: Engine, disk_shares: DiskShares) -> None:
        self._engine, self._disk_shares = engine, disk_shares

    def is_running(self, study: Study) -> bool:
        """Also if it is due. Its processes lock its log, so a later daemon can tell too."""
        if not (study.spec.on_end and study.record.end):
            return False
        try:
            with open(self._log(study.id), "r+b") as log:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
        return study.id in self._engine.db.owed_notices()

    def _log(self, id: int) -> str:
        return f"{self._engine.folders.study(id)}/logs/on-end.log"

    async def run(self, id: int) -> None:
        engine = self._engine
        engine.settle()
        if (study := engine.db.study(id)) is None:
            return
        log = self._log(id)
        try:
            process = self._start(study, log) if study.record.end else None
        except (OSError, ValueError) as error:
            process = None
            self._note(id, f"on_end could not be started: {error}")
        engine.record(SetOnEndOwed(id, False))
        while process and process.poll() is None:  # not awaited, as a cancel would kill it
            await anyio.sleep(0.2)
        self._disk_shares.held_for_on_end.pop(id, None)
        if process:
            status = process.returncode
            self._note(id, f"on_end exited with status {status}. See {log}" if status else None)

    def _start(self, study: Study, log: str) -> "subprocess.Popen[bytes]":
        submitter = self._engine.db.submitter(study.id)
        variables, root = self._variables(study), f"{self._engine.folders.root}/"
        own = {os.fsencode(name): os.fsencode(x) for name, x in variables.items()}
        if best := variables["HPD_BEST_DIR"]:  # the study may be extended, and find a better one
            self._disk_shares.held_for_on_end[study.id] = best.removeprefix(root)
        os.makedirs(os.path.dirname(log), exist_ok=True)
        with open(log, "a+b") as output:
            with contextlib.suppress(OSError):
                fcntl.flock(output, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return subprocess.Popen(
                study.spec.on_end,
                cwd=submitter.cwd,
                env=submitter.env | own,
                umask=submitter.umask,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[output.fileno()],  # keeps the lock if it redirects stdout and stderr
                start_new_session=True,
            )

    def _variables(self, study: Study) -> dict[str, str]:
        end, front = study.record.end, study.record.front
        assert end is not None
        best = self._engine.db.trial(study.id, front[0].trial) if front else None
        values = best.phase.values if best and isinstance(best.phase, Completed) else []
        return {
            "HPD_HOME": self._engine.home.path,
            "HPD_STUDY": str(study.id),
            "HPD_STUDY_NAME": study.spec.name,
            "HPD_STUDY_STATE": end.state,
            "HPD_STUDY_REASON": (end.reason or "").replace("\0", ""),
            "HPD_STUDY_DIR": self._engine.folders.study(study.id),
            "HPD_BEST_TRIAL": str(best.shown_number) if best else "",
            "HPD_BEST_VALUE": str(values[0]) if values else "",
            "HPD_BEST_PARAMS": json.dumps(best.params) if best else "",
            "HPD_BEST_CHECKPOINT": (best and checkpoint_scores.scored_checkpoint(best)) or "",
            "HPD_BEST_DIR": self._engine.folders.trial(study.id, best.number) if best else "",
        }

    def _note(self, id: int, text: str | None) -> None:
        """Sets the study's note on its `on_end`. None removes that of an earlier run."""
        engine = self._engine
        engine.settle()
        if study := by_id(engine, id):
            engine.post(OnEndRan(study, text))
            engine.settle()
