"""One trial, in a fork of the script that has reached its search."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from hpd.trial import channel, early_exit, intercept, wire
from hpd.trial.files import wrappers
from hpd.trial.integrations.transformers import arguments as trainer_arguments
from hpd.trial.intercept import fork_point, rng_state, script_state, search_calls, serialization
from hpd.trial.intercept.connection import Link
from hpd.trial.intercept.trial_files import FileWatch
from hpd.trial.randomness import seeding

_POLL = 0.02  # seconds


def may_lose_state() -> bool:
    """Whether the job was submitted with --isolate."""
    return os.environ.get("HPD_ISOLATE") == "1"


def for_changing(name: str) -> str:
    return f"its objective changes `{name}`, which a process of its own would not hand back"


class Run:
    def __init__(self, objective: object, names: list[str], is_isolated: bool = False) -> None:
        """`names` are those of the objectives. An isolated trial may lose what it changes."""
        fork_point.reach_call()
        intercept.role = None
        self._objective, self._names, self._link = objective, names, Link()
        self._is_isolated = is_isolated or may_lose_state()
        self._unsent, self._began, self._waited = "", time.monotonic(), 0.0
        self.is_spokesman = intercept.rank() == 0
        self._bar: float | None = None  # the best value when it looked at other trials
        self.is_stopping: Callable[[], bool] = lambda: False
        self.welcome = self._link.converse("hello", is_in_a_group=bool(os.environ.get("HPD_GROUP")))
        self.index: int = self.welcome["index"]
        wrappers.begin_objective()
        assert fork_point.inherited is not None
        self._files = FileWatch(search_calls.count, fork_point.inherited.files, self._on_change)
        founder = int(os.environ["HPD_FOUNDER"])  # a clone draws as its ancestor did
        seeding.advance(founder)
        # A trial that runs alone goes on with the script's random numbers, as in one process.
        self._goes_on = self.welcome["goes_on"]
        if self._goes_on:
            rng_state.restore(serialization.decode(self.welcome["states"]), objective)
        rng_state.branch(founder, objective, only_cuda=self._goes_on)

    def _on_change(self, name: str) -> None:
        if self.is_spokesman and not self._is_isolated:
            self._link.void(for_changing(name))

    def on_looking(self, wants_best: bool) -> None:
        """The objective is about to learn how other trials have done. One after another, those
        before it would have ended, so it waits a little for them, and long if there is no best."""
        if self._files.after_looking is None:
            self._files.after_looking = set()
        took = time.monotonic() - self._began - self._waited
        while True:
            self._bar, is_early = self.call("best value")
            patience = 60 + 10 * took if self._bar is None else 1 + took / 4
            if not (wants_best and is_early and self._waited < patience):
                return
            time.sleep(_POLL)
            self._waited += _POLL
            channel.tell(wire.Waited(_POLL))

    def require_plain(self, value: object, deed: str) -> None:
        """Only plain data gets from one process to another."""
        if serialization.is_whole(encoded := serialization.encode(value)):
            self._files.handed_back += repr(encoded)[:10_000]
            return
        if not self._is_isolated:
            self._link.void(f"its objective {deed}, which cannot leave its process")
        channel.note("not plain", f"The objective {deed}, so the script's study holds only text.")

    def call(self, method: str, *arguments: Any) -> Any:
        reply = self._link.converse("call", method=method, given=serialization.encode(arguments))
        if "error" in reply:
            raise serialization.decode_error(reply["error"])
        return serialization.decode(reply["value"])

    def show(self, params: dict[str, Any]) -> None:
        if self.is_spokesman:
            channel.tell(wire.Chosen(shown(params)))

    def report(self, step: Any, value: Any) -> None:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            early_exit.report(max(int(step), 0), {self._names[0]: float(value)})

    def complete(
        self,
        work: Callable[[], Any],
        pruned: tuple[Any, ...] = (),
        caught: tuple[Any, ...] = (),
        needs_value: bool = True,
    ) -> NoReturn:
        """Does the trial's work, tells the driver and hpd how it came out, and ends the process."""
        self._pass_on_output()
        is_watched = self.is_spokesman and not self._is_isolated
        state_before = script_state.Watch(self._objective) if is_watched else None
        if state_before:
            state_before.follow_imports()
        values: Any = None
        error: BaseException | None = None
        try:
            values = as_numbers(work())
            trainer_arguments.conclude()
            concluded = conclusion(values, len(self._names), needs_value)
        except early_exit.Leaving:
            search_calls.leave(0)
        except pruned as raised:
            concluded, error = wire.Concluded("pruned", [], str(raised) or None), raised
        except BaseException as raised:
            error = raised
            concluded = wire.Concluded("failed", expected=isinstance(error, caught))
            below, ours = raised.__traceback__, os.path.dirname(__file__)
            while below and below.tb_frame.f_code.co_filename.startswith(ours):
                below = below.tb_next
            traceback.print_exception(type(raised), raised, below)
            sys.last_value = raised  # whence it reaches the trial's reason
        channel.run_watchers()
        if state_before and (name := state_before.changed()):
            self._on_change(name)
        if self.is_spokesman:
            looked = self._files.after_looking
            self._link.send("print", text=self._unsent)
            self._link.converse(
                "result",
                values=serialization.encode(values),
                error=serialization.encode_error(error) if error else None,
                states=serialization.encode(self._goes_on and rng_state.states(self._objective)),
                stops=self.is_stopping(),
                bar=self._bar,
                handed=self._files.hand_over(),
                after_looking=None if looked is None else sorted(looked),
                made_if_missing=self._files.made_if_missing() if is_watched else {},
            )
            if os.environ.get("HPD_JUDGED") != "1":  # or it would count towards a rung
                channel.report_result(dict(zip(self._names, concluded.values)))
            channel.tell(concluded)
        search_calls.leave(int(concluded.state == "failed" and error is not None))

    def _pass_on_output(self) -> None:
        """What the objective prints is also the script's output, as it is in one process."""
        stream: Any = sys.__stdout__
        write = stream.write

        def write_twice(text: str) -> Any:
            written = write(text)
            if os.getpid() == intercept.pid:
                with self._link.lock:
                    lines, end, rest = (self._unsent + text).rpartition("\n")
                    due, self._unsent = lines + end, rest
                    if len(rest) > 2**16:
                        due, self._unsent = due + rest, ""
                    for at in range(0, len(due), 2**20):
                        self._link.send("print", text=due[at : at + 2**20])
            return written

        if self.is_spokesman:
            with contextlib.suppress(AttributeError):
                stream.write = write_twice


def conclusion(values: Any, wanted: int, needs_value: bool = True) -> wire.Concluded:
    """How a trial comes out whose objective has returned this."""
    numbers = values if isinstance(values, list) else [values]
    if any(type(x) is not float for x in numbers):
        reason = f"the objective returned {serialization.text_of(values)}. Return a number"
    elif len(numbers) != wanted:
        reason = f"the objective returned {len(numbers)} values for {wanted} directions"
    elif any(map(math.isnan, numbers)):
        return wire.Concluded("failed", [], "the objective returned NaN")
    else:
        return wire.Concluded("completed", numbers)
    return wire.Concluded("failed", [], reason) if needs_value else wire.Concluded("completed")


def numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{at}" for at in range(count)]


def as_numbers(result: Any) -> Any:
    def number(value: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            return float(value.item() if hasattr(value, "item") else value)
        return value

    return [number(x) for x in result] if isinstance(result, (list, tuple)) else number(result)


def shown(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): shown(inner) for name, inner in value.items()}
    value = serialization.from_numpy(value)
    if value is None or isinstance(value, (bool, float, str)):
        return value
    return value if isinstance(value, int) and abs(value) < 2**63 else serialization.text_of(value)
