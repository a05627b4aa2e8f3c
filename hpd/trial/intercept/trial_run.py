"""One trial, in a run of the script that has reached its search."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from hpd.trial import channel, early_exit, intercept, sockets, wire
from hpd.trial.files import wrappers
from hpd.trial.integrations.transformers import arguments as trainer_arguments
from hpd.trial.intercept import file_appends, rng_state, search_calls, serialization
from hpd.trial.intercept.connection import Line
from hpd.trial.randomness import seeding


class Run:
    def __init__(self, objective: object, names: list[str]) -> None:
        """`names` are those of the objectives."""
        intercept.role = None
        self._objective, self._names = objective, names
        self._lock = threading.RLock()
        self._unsent = ""
        self.is_spokesman = intercept.rank() == 0
        number = int(os.environ["HPD_TRIAL"])
        self._who = [number, int(os.environ["HPD_ATTEMPT"]), intercept.rank()]
        self._path = os.environ.get("HPD_DRIVER") or f"{intercept.folder}/driver.sock"
        self._line: Line | None = None
        self._serial = 0
        welcome = self._converse("hello")
        self.index: int = welcome["index"]
        if warning := file_appends.finish():
            self._send("warn", text=warning)
        wrappers.begin_objective()
        founder = int(os.environ["HPD_FOUNDER"])  # a clone draws as its ancestor did
        seeding.advance(founder)
        # A trial that runs alone goes on with the script's random numbers, as in one process.
        self._goes_on = welcome["goes_on"]
        if self._goes_on:
            rng_state.restore(serialization.decode(welcome["states"]), objective)
        rng_state.branch(founder, objective, only_cuda=self._goes_on)

    def call(self, method: str, *arguments: Any) -> Any:
        if os.getpid() != intercept.start[0]:
            raise RuntimeError("a trial can be used only in the process of its objective")
        reply = self._converse("call", method=method, arguments=serialization.encode(arguments))
        if "error" in reply:
            raise serialization.decode_error(reply["error"])
        return serialization.decode(reply["value"])

    def show(self, params: dict[str, Any]) -> None:
        if self.is_spokesman:
            channel.tell(wire.Chosen(_shown(params)))

    def report(self, step: Any, value: Any) -> None:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            early_exit.report(max(int(step), 0), {self._names[0]: float(value)})

    def complete(
        self, work: Callable[[], Any], pruned: tuple[Any, ...] = (), caught: tuple[Any, ...] = ()
    ) -> NoReturn:
        """Does the trial's work, tells the driver and hpd how it came out, and ends the process."""
        self._pass_on_output()
        variables = getattr(self._objective, "__globals__", {})
        before = dict(variables)
        values: Any = None
        error: BaseException | None = None
        state: Literal["completed", "pruned", "failed"] = "completed"
        reason = None
        try:
            values = _as_numbers(work())
            trainer_arguments.conclude()
            reason = self._objection(values)
            state = "failed" if reason else state
        except early_exit.Leaving:
            search_calls.leave(0)
        except pruned as raised:
            state, reason, error = "pruned", str(raised) or None, raised
        except BaseException as raised:
            state, error = "failed", raised
            below, ours = raised.__traceback__, os.path.dirname(__file__)
            while below and below.tb_frame.f_code.co_filename.startswith(ours):
                below = below.tb_next
            traceback.print_exception(type(raised), raised, below)
            sys.last_value = raised  # whence it reaches the trial's reason
        channel.run_watchers()
        changed = [x for x, old in before.items() if variables.get(x) is not old and x[0] != "_"]
        if changed:
            text = (
                f"The objective sets the global `{changed[0]}`, which no other trial will see, nor "
                "the script. To keep a best model, save each under $HPD_TRIAL_DIR, or submit with "
                "--no-intercept."
            )
            channel.note("globals", text)
        if self.is_spokesman:
            self._send("print", text=self._unsent)
            states = rng_state.states(self._objective) if self._goes_on else None
            failure = serialization.encode_error(error) if error else None
            encode = serialization.encode
            self._converse("result", values=encode(values), error=failure, states=encode(states))
            numbers = _listed(values) if state == "completed" else []
            if os.environ.get("HPD_JUDGED") != "1":  # or it would count towards a rung
                channel.report(None, dict(zip(self._names, numbers)))
            expected = isinstance(error, caught)
            channel.tell(wire.Concluded(state, numbers, reason, expected))
        search_calls.leave(int(state == "failed" and error is not None))

    def _objection(self, values: Any) -> str | None:
        numbers = _listed(values)
        if any(type(x) is not float for x in numbers):
            return f"the objective returned {serialization.text_of(values)}. Return a number"
        if len(numbers) != len(self._names):
            return f"the objective returned {len(numbers)} values for {len(self._names)} directions"
        return "the objective returned NaN" if any(map(math.isnan, numbers)) else None

    def _pass_on_output(self) -> None:
        """What the objective prints is also the script's output, as it is in one process."""
        stream: Any = sys.__stdout__
        write = stream.write

        def write_twice(text: str) -> Any:
            written = write(text)
            if os.getpid() == intercept.start[0]:
                with self._lock:
                    lines, end, rest = (self._unsent + text).rpartition("\n")
                    due, self._unsent = lines + end, rest
                    if len(rest) > 2**16:
                        due, self._unsent = due + rest, ""
                    for at in range(0, len(due), 2**20):
                        self._send("print", text=due[at : at + 2**20])
            return written

        if self.is_spokesman:
            with contextlib.suppress(AttributeError):
                stream.write = write_twice

    def _send(self, kind: str, **fields: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._line:
                self._line.send(kind, **fields)

    def _converse(self, kind: str, **fields: Any) -> dict[str, Any]:
        """A line to another node breaks whenever the daemon restarts, so it asks until it is
        answered. If the driver has gone, hpd stops this trial: ending would count as a failure."""
        with self._lock:
            self._serial += 1
            while True:
                try:
                    self._line = self._line or Line(sockets.connect(self._path))
                    self._line.send(kind, who=self._who, serial=self._serial, **fields)
                    return self._line.receive()
                except OSError:
                    if self._line:
                        self._line.socket.close()
                    self._line = None
                    time.sleep(0.2)


def _as_numbers(result: Any) -> Any:
    def number(value: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            return float(value.item() if hasattr(value, "item") else value)
        return value

    return [number(x) for x in result] if isinstance(result, (list, tuple)) else number(result)


def _listed(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values]


def _shown(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _shown(inner) for name, inner in value.items()}
    value = serialization.from_numpy(value)
    if value is None or isinstance(value, (bool, float, str)):
        return value
    return value if isinstance(value, int) and abs(value) < 2**63 else serialization.text_of(value)
