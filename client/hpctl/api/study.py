"""The Python client's handle on one study."""

import codecs
import math
import operator
import os
import pathlib
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hpctl import pbt_ancestry, queries
from hpctl.api.results import Best, Status, Trial, Why, recast
from hpctl.export import formats, trial_columns
from hpctl.export.output_file import Written
from hpctl.terminal import log_output, phrases
from hpctl.terminal.output import print_notes, remark
from hpctl.terminal.progress import changes, follow, tie_in, until_paused
from hpd.protocol import messages
from hpd.protocol.connection import ask
from hpd.protocol.errors import HpdError, Refusal
from hpd.protocol.home import Home
from hpd.protocol.units import parse_size

if TYPE_CHECKING:
    import pandas


class StudyFailed(HpdError):
    """The awaited study failed or was cancelled."""

    exit_status = 1


@dataclass(unsafe_hash=True)
class Study:
    """Comes from `submit`, `study` or `studies`. Each method asks the daemon afresh."""

    id: int
    name: str
    _notes_shown: list[str] = field(default_factory=list, compare=False)
    _found_by: str | None = field(default=None, compare=False)
    _home: str = field(default_factory=lambda: Home.current().path)

    def __repr__(self) -> str:
        return f"<Study {self.id} {self.name!r}>"

    def status(self) -> Status:
        """Its state, counts, notes and best trial so far."""
        return recast(queries.study(self._reference()), Status)

    def wait(
        self, timeout: float | None = None, *, progress: bool = True, check: bool = True
    ) -> Status:
        """Blocks until the study is over, through restarts of the daemon.

        Raises `WaitTimeout` after `timeout` seconds, and `StudyFailed` if the study failed or was
        cancelled, unless `check` is false. Neither a timeout nor Ctrl-C stops the study.
        With `progress`, progress, new notes and any tie for the best value go to stderr.
        """
        self._reference()
        timeout = _seconds(timeout)
        try:
            if progress:
                view = follow(self.id, self._notes_shown, timeout)
                if tie := tie_in(view):
                    remark(f"tie: {tie}")
            else:
                (view,) = deque(changes(self.id, lambda text: None, timeout), maxlen=1)
        except KeyboardInterrupt:
            remark(
                f"Detached; {phrases.title(self)} goes on.\n"
                f"  Come back: hpctl.study({self.id}).wait()\n"
                f"  Stop it:   hpctl.study({self.id}).cancel()"
            )
            raise
        if check and view.state != "completed":
            end = "was cancelled" if view.state == "cancelled" else view.state
            raise StudyFailed(
                f"{phrases.title(view)} {end}{f': {view.reason}' if view.reason else ''}\n"
                f"See hpctl.study({self.id}).trials() and .logs(); .retry() runs it again."
            )
        return recast(view, Status)

    def updates(self, timeout: float | None = None) -> Iterator[Status]:
        """The status now, then after each change, until the study is over.

        Changes that come close together arrive as one. `timeout` is for the whole loop.
        """
        self._reference()
        views = changes(self.id, remark, _seconds(timeout))
        return (recast(view, Status) for view in views)

    def trials(self) -> list[Trial]:
        """All trials so far, so that `trials()[n]` is trial n."""
        return [recast(trial, Trial) for trial in queries.trials(self._reference())]

    def best(self) -> Best:
        """The best trial on the first objective. Raises `Refusal` if none has completed."""
        return recast(queries.best(self._reference()), Best)

    def ancestry(self, trial: int | None = None) -> list[pbt_ancestry.Stage]:
        """The schedule of a PBT trial: the trials that it descends from, and then itself.

        The default is the best trial, or the leader so far while none has completed.
        """
        return pbt_ancestry.trace(self._reference(), _optional_int(trial))[1]

    def dataframe(self) -> "pandas.DataFrame":
        """A row for each trial, with a column for each objective and parameter. Needs pandas."""
        try:
            import pandas
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"A DataFrame needs pandas ({error}). Install it: {sys.executable} -m pip install "
                "pandas. Or use trials(), which needs nothing.",
                name="pandas",
            ) from None
        objectives, trials = self.status().metrics, queries.trials(self.id)
        index = pandas.Index([trial.number for trial in trials], name="trial", dtype="int64")
        series = {
            name: pandas.Series(cells, index=index, dtype=dtype)
            for name, (cells, dtype) in trial_columns.columns(objectives, trials).items()
        }
        return pandas.DataFrame(series, index=index)

    def report(self, path: str | os.PathLike[str], *, force: bool = False) -> pathlib.Path:
        """Writes its charts as one HTML file that opens offline, and gives that file's path.

        Without `force`, only an earlier report of this study is replaced.
        """
        from hpctl.charts import report

        return _path_of(report.write(self._reference(), path, force))

    def export(self, path: str | os.PathLike[str], *, force: bool = False) -> pathlib.Path:
        """Writes its trials as `.csv` or as an Optuna `.db`, and gives that file's path.

        Without `force`, only an untouched earlier export of this study is replaced.
        """
        return _path_of(formats.write(self._reference(), path, force))

    def logs(self, trial: int | None = None, *, attempt: int | None = None) -> str:
        """A trial's output so far. The default is that of `hpctl logs`."""
        request = messages.GetLog(self._reference(), _optional_int(trial), _optional_int(attempt))
        return b"".join(log_output.read(request)).decode(errors="replace")

    def follow_logs(self, trial: int | None = None) -> Iterator[str]:
        """The same output in pieces, as it is written, until the trial ends."""
        request = messages.GetLog(self._reference(), _optional_int(trial), follow=True)
        return codecs.iterdecode(log_output.read(request), "utf-8", "replace")

    def why(self) -> Why:
        """What its trials wait for, and its latest failures by kind."""
        return recast(ask(messages.GetWhy(self._reference()), messages.Why).why, Why)

    def pause(self, *, wait: bool = False, timeout: float | None = None) -> Status:
        """Running trials end at their next checkpoint, or finish if they can't save one.

        With `wait`, returns once none runs, or raises `WaitTimeout` after `timeout` seconds.
        """
        timeout = _seconds(timeout)
        status = self._change(messages.Pause(self._reference()))
        return recast(until_paused(status, timeout), Status) if wait else status

    def resume(self, *, max_size: str | None = None) -> Status:
        """Lets a paused study go on. `max_size`, such as "80GiB", is a new checkpoint budget."""
        return self._change(messages.Resume(self._reference(), _size(max_size)))

    def cancel(self, trial: int | None = None) -> Status:
        """Ends the study or one trial, and returns once the processes are gone."""
        return self._change(messages.Cancel(self._reference(), _optional_int(trial)))

    def retry(self, trial: int | None = None) -> Status:
        """Runs failed and cancelled trials again, or this one, with the same parameters."""
        return self._change(messages.Retry(self._reference(), _optional_int(trial)))

    def extend(self, trials: int) -> Status:
        """Adds this many trials, also to a finished study."""
        return self._change(messages.Extend(self._reference(), _integer(trials)))

    def remove(self) -> None:
        """Deletes a study that is over, with its logs and checkpoints, once its `on_end` has ended.

        If it was found by a name, that must mean only this study, of the project that you are in.
        """
        self._change(messages.Remove(self._reference(), self._found_by))

    def _change(self, request: messages.Change) -> Status:
        return recast(queries.change(request), Status)

    def _reference(self) -> str:
        """Its id for a request. Under another home, the same id would be another study."""
        if Home.current().path != self._home:
            raise Refusal(f"Study {self.id} belongs to {self._home}. Set HPD_HOME back to that.")
        return str(self.id)


def _path_of(written: Written) -> pathlib.Path:
    print_notes(written.notes)
    return pathlib.Path(written.path)


def _integer(number: int) -> int:
    """Also takes NumPy's integers, such as a DataFrame's index gives."""
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise Refusal(f"{number!r:.80} is not a whole number. Give one, such as 3.")
    return operator.index(number)


def _optional_int(number: int | None) -> int | None:
    return None if number is None else _integer(number)


def _size(text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(str(text))
    except ValueError as error:
        raise Refusal(f"Invalid value for max_size: {error}") from None


def _seconds(timeout: float | None) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    if not isinstance(timeout, int | float) or math.isnan(timeout):
        raise Refusal(f"{timeout!r:.80} is not a timeout. Give seconds, or None for no limit.")
    return timeout
