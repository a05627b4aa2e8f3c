"""The driver's loop: asks hpd for trials, answers them, and hands each result to the script."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import selectors
import sys
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

from hpd.trial import intercept, oom, sockets, wire
from hpd.trial.constants import CONTEXT
from hpd.trial.intercept import (
    fork_point,
    rng_state,
    script_state,
    search_calls,
    search_record,
    serialization,
    trial_files,
    trial_run,
)
from hpd.trial.intercept.connection import Line
from hpd.trial.timeout_clock import TICK, RunningClock


class TrialFailed(Exception):
    """A trial's process ended without a result."""


class TrialStopped(TrialFailed):
    """hpd has pruned or cancelled it."""


class Conductor(Protocol):
    """A library's side of a search. Trials are known by their index in it."""

    objective: object  # or whatever else leads to the script's code that trials run
    is_isolated: bool  # its trials would lose what they change without hpd too
    callbacks: Sequence[object]  # which the script runs itself, after each trial

    def run_trial(self) -> NoReturn:
        """Called in a fork."""

    def finish_in_place(self, unfinished: list[int], timeout: float | None) -> None: ...

    def fail_unfinished(self) -> None:
        """The script is being ended."""

    def describe(self) -> dict[str, Any]:
        """Fields of the `searching` entry."""

    def limit(self, begun: int) -> int | None:
        """How many trials are wanted in all."""

    def resume(self, start: Any, saved: dict[int, Any], told: set[int]) -> None:
        """From what `save` gave in an earlier run."""

    def save(self, index: int | None) -> Any:
        """A trial as it stands, or with None, all that there was before the first."""

    def begin(self, index: int) -> None: ...

    def answer(self, index: int, method: str, arguments: Any) -> Any: ...

    def tell(self, index: int, values: Any, error: Exception | None) -> None: ...


def give_back_memory() -> int:
    """Returns what this process still holds on a card, as far as it can tell."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return 0
    gc.collect()
    with contextlib.suppress(Exception):
        cuda.empty_cache()
        return int(cuda.memory_reserved()) + CONTEXT
    return CONTEXT


class _Peer:
    """A line from one rank of one attempt."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self.index = self.attempt = self.rank = -1
        self.waits_with: dict[str, Any] | None = None


class _Past:
    """What a rank has been told, on whichever line."""

    def __init__(self) -> None:
        self.asked = 0  # how often, whether to prune
        self.serial = 0
        self.reply: dict[str, Any] = {}


class Loop:
    def __init__(
        self, conductor: Conductor, timeout: float | None, point: fork_point.ForkPoint
    ) -> None:
        self._conductor, self._timeout, self._point = conductor, timeout, point
        self._selector = selectors.DefaultSelector()
        self._log = f"log-{search_calls.count}"
        self._peers: list[_Peer] = []
        self._news: dict[str, Any] | None = None
        self._serial = self._begun = 0
        self._told: set[int] = set()
        self._results: dict[int, dict[str, Any]] = {}
        self._verdicts: dict[tuple[int, int], list[Any]] = {}  # on pruning, by index and attempt
        self._pasts: dict[tuple[int, ...], _Past] = {}  # by index, attempt, rank and process
        self._borrower: int | None = None  # the trial that goes on with the script's generators
        self._clock, self._spent = RunningClock(), 0.0
        self._since: float | None = None
        self._is_returning = self._may_return = False
        self.why_in_place: str | None = None
        self._watch_callbacks()
        self._heard = script_state.Watch({"callbacks": conductor.callbacks})

    def run(self, opening: dict[str, Any]) -> None:
        path = f"{intercept.folder}/driver.sock"
        self._files = trial_files.TrialFiles(search_calls.count, opening["objectives"][0]["goal"])
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            search_record.remove("driver.sock")
            listener = stack.enter_context(sockets.listen(path))
            self._shim = Line(stack.enter_context(sockets.connect(os.environ["HPD_CHANNEL"])))
            self._watch(listener, lambda: self._welcome(listener.accept()[0]))
            self._watch(self._shim.socket, self._read_news)
            self._watch(self._point.lifeline, self._fork_again)
            if is_fresh := not search_record.has(self._log):
                search_calls.forget_the_rest()
                search_record.write(self._log, self._conductor.save(None))
            self._files.rename = trial_files.put_back(search_calls.count, self._conductor.objective)
            if not is_fresh:
                self._resume()
            self.limit = self._wanted()
            why_local = fork_point.why_local(is_first_search=not search_calls.count)
            opening.update(runs="forked", is_fresh=is_fresh, why_local=why_local)
            self._shim.post(wire.Listen())  # first, or the news might go to an earlier line
            self._shim.post(wire.Searching(**opening, limit=self.limit, held=give_back_memory()))
            try:
                self._serve()
            except Exception:
                self.why_in_place = None
                self._come_back()
                self._abandon()
                raise
            self._come_back()

    def what_is_left(self) -> tuple[list[int], int, float | None]:
        """The trials that are void, how many have begun, and what remains of the timeout."""
        left = None if self._timeout is None else max(self._timeout - self._elapsed(), 0)
        return sorted(set(range(self._begun)) - self._told), self._begun, left

    def _serve(self) -> None:
        while not (self._is_over() or self.why_in_place):
            left = None
            if self._timeout is not None and self._since is not None and self.limit != 0:
                left = min(max(self._timeout - self._elapsed(), 0), TICK)
            for key, _ in self._selector.select(left):
                key.data()
            self._ask_for([])
        if self._news and self._news["fault"]:
            # In other words, or the script would be taken to have run out of memory itself.
            fault = oom.GPU.sub(b"no GPU memory", self._news["fault"].encode())
            fault = oom.HOST.sub(b"no RAM", fault)
            raise RuntimeError(f"hpd ended this search: {fault.decode()}")

    def _come_back(self) -> None:
        self._shim.post(wire.Returning(in_place=bool(self.why_in_place)))
        self._is_returning = True
        while not self._may_return:
            self._read_news()
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        self._shim.post(wire.Returned())
        kept = self._told if self.why_in_place else set(range(self._begun))
        self._files.settle(self._news["first"] if self._news else 0, kept, self._begun)

    def _watch_callbacks(self) -> None:
        objective = self._conductor.objective
        self._reached = script_state.Watch(objective) if self._conductor.callbacks else None

    def _fork_again(self, changed: str | None = None) -> None:
        """The template has died, or a callback has changed what the next trials are to find."""
        self._selector.unregister(self._point.lifeline)
        old, new = self._point, fork_point.choose({}, False)
        old.close()
        if new is None:
            self._conductor.run_trial()
        if isinstance(new, str):
            cause = f"a callback changes `{changed}`" if changed else "its template has died"
            self.why_in_place = f"{cause}, and {new}"
        else:
            self._point = new
            self._watch(new.lifeline, self._fork_again)
            self._watch_callbacks()

    def _abandon(self) -> None:
        """The trials that were running have been cancelled."""
        for index in set(range(self._begun)) - self._told:
            with contextlib.suppress(Exception):
                self._conductor.answer(index, "abandon", ())
                self._note_down(index, told=True)

    def _watch(self, source: Any, action: Any) -> None:
        self._selector.register(source, selectors.EVENT_READ, action)

    def _welcome(self, sock: Any) -> None:
        self._peers.append(_Peer(Line(sock)))
        self._watch(sock, functools.partial(self._read_peer, self._peers[-1]))

    def _close(self) -> None:
        self._point.close()
        self._selector.close()
        for name in ("driver.sock", "fork.sock"):
            search_record.remove(name)
        for peer in self._peers:
            peer.line.socket.close()

    def _resume(self) -> None:
        start, *entries = search_record.read(self._log)
        search_record.write(self._log, start, *entries)  # without a torn end
        for entry in entries:
            self._spent = entry["elapsed"]
            if entry.get("told"):
                self._told.add(entry["index"])
                self._files.effect = self._files.effect or entry.get("effect")
            elif "result" in entry:
                result = self._results[entry["index"]] = entry["result"]
                self._files.take(entry["index"], result, serialization.decode(result["values"]))
        saved = {entry["index"]: entry["saved"] for entry in entries}
        self._begun = len(saved)
        self._conductor.resume(start, saved, self._told)
        if saved:
            rng_state.branch(-self._begun, self._conductor.objective)

    def _elapsed(self) -> float:
        return self._spent + (self._clock.now() - self._since if self._since is not None else 0)

    def _wanted(self) -> int | None:
        is_late = self._timeout is not None and self._elapsed() >= self._timeout
        return 0 if is_late else self._conductor.limit(self._begun)

    def _is_over(self) -> bool:
        news = self._news
        if news is None or news["serial"] != self._serial:
            return False
        is_closed = bool(news["fault"]) or not news["is_open"]
        return is_closed and self._told.issuperset(range(news["made"] - news["first"]))

    def _note_down(self, index: int, **more: Any) -> None:
        if search_record.has(self._log):
            entry = {"index": index, "saved": self._conductor.save(index), **more}
            search_record.append(self._log, {**entry, "elapsed": self._elapsed()}, sync=bool(more))

    def _ask_for(self, heard: list[int]) -> None:
        if heard or self._wanted() != self.limit:
            self._serial, self.limit = self._serial + 1, self._wanted()
            self._shim.post(wire.Wanted(self._serial, self.limit, heard))

    def _read_news(self) -> None:
        for news in self._shim.read_some():
            self._shim.post(wire.Listen())
            if news["search"] != search_calls.count:
                continue
            self._may_return |= self._is_returning and news["may_return"]
            # A trial may have finished just as the search turned to going on in place.
            if self.why_in_place if self._is_returning else not news["may_return"]:
                self._take(news)

    def _take(self, news: dict[str, Any]) -> None:
        self._news = news
        while self._begun < news["made"] - news["first"]:
            self._conductor.begin(self._begun)
            self._note_down(self._begun)
            self._begun += 1
        if self._since is None and self._begun:
            self._since = self._clock.now()  # the wait for the first card doesn't count
        for ended in news["ended"]:
            if ended["trial"] - news["first"] not in self._told:
                self._finish(ended["trial"] - news["first"], ended)
        if self._reached and not self.why_in_place and (name := self._reached.changed()):
            self._fork_again(name)
        if news["serial"] == self._serial and not self.why_in_place:
            self._ask_for([ended["trial"] for ended in news["ended"]])
        self._serve_those_waiting()

    def _finish(self, index: int, ended: dict[str, Any]) -> None:
        """Only now is the result final: hpd may have voided an attempt that gave one."""
        result, objective = self._results.pop(index, {}), self._conductor.objective
        self._verdicts = {key: x for key, x in self._verdicts.items() if key[0] != index}
        self._pasts = {key: x for key, x in self._pasts.items() if key[0] != index}
        if result.get("attempt") != ended["attempt"] or ended["state"] == "cancelled":
            kind = TrialStopped if ended["state"] in ("pruned", "cancelled") else TrialFailed
            result = {"error": serialization.encode_error(kind(ended["reason"]))}
        if self._borrower == index:
            self._borrower = None
            if result.get("states"):
                rng_state.restore(serialization.decode(result["states"]), objective)
            else:
                rng_state.branch(index, objective)
        error = serialization.decode_error(result["error"]) if result["error"] else None
        self._told.add(index)
        number = None  # if the callbacks raise, they are not to be called again
        try:
            if result.get("stops"):
                self._conductor.answer(index, "stop", ())
            with self._files.of(ended["trial"]):
                self._conductor.tell(index, serialization.decode(result.get("values")), error)
            number = ended["trial"]
        finally:
            if (effect := self._files.effect) and self._heard.changed():
                # Only calling them again would bring that state back, so a later run starts over.
                search_record.remove(self._log)
            self._note_down(index, told=True, number=number, effect=effect)

    def _read_peer(self, peer: _Peer) -> None:
        try:
            messages = peer.line.read_some()
        except (OSError, ValueError):
            self._selector.unregister(peer.line.socket)
            self._peers.remove(peer)
            peer.line.socket.close()
            return
        for message in messages:
            if message["type"] == "print":
                stream: Any = sys.__stdout__
                with contextlib.suppress(ValueError, OSError):
                    stream.write(message["text"])
            else:
                peer.waits_with = message
                self._serve_those_waiting()

    def _serve_those_waiting(self) -> None:
        for peer in sorted(self._peers, key=lambda peer: peer.rank):
            if peer.waits_with and (reply := self._reply(peer, peer.waits_with)) is not None:
                peer.waits_with = None
                with contextlib.suppress(OSError):
                    peer.line.send("reply", **reply)

    def _reply(self, peer: _Peer, message: dict[str, Any]) -> dict[str, Any] | None:
        """None for not yet."""
        trial, peer.attempt, peer.rank, pid = message["who"]
        peer.index = trial - self._news["first"] if self._news else -1
        if not 0 <= peer.index < self._begun or peer.index in self._told:
            return None
        past = self._pasts.setdefault((peer.index, peer.attempt, peer.rank, pid), _Past())
        if message["serial"] > past.serial:  # else it asks again, as its line broke
            reply = self._first_reply(peer, past, message)
            if reply is None:
                return None
            past.serial, past.reply = message["serial"], reply
        return past.reply

    def _first_reply(
        self, peer: _Peer, past: _Past, message: dict[str, Any]
    ) -> dict[str, Any] | None:
        index = peer.index
        if message["type"] == "void":
            self.why_in_place = self.why_in_place or message["why"]
        if self.why_in_place:
            return None
        if message["type"] == "hello":
            if self._borrower is None and self._begun - len(self._told) == 1 and not peer.rank:
                self._borrower = index
            goes_on = self._borrower == index and not message["is_in_a_group"]
            states = serialization.encode(goes_on and rng_state.states(self._conductor.objective))
            trial = serialization.encode(self._conductor.answer(index, "trial", ()))
            return {"index": index, "states": states, "goes_on": goes_on, "trial": trial}
        if message["type"] == "result":
            if path := self._files.take(index, message, serialization.decode(message["values"])):
                self.why_in_place = trial_run.for_changing(path)
                return None
            if handed := message.pop("handed", None):
                self._files.take_over(message["who"][0], handed)
            self._results[index] = {**message, "attempt": peer.attempt}
            self._note_down(index, result={**self._results[index], "states": None})
            return {}
        return self._answer(peer, past, message["method"], message["given"])

    def _answer(
        self, peer: _Peer, past: _Past, method: str, arguments: Any
    ) -> dict[str, Any] | None:
        verdicts = self._verdicts.setdefault((peer.index, peer.attempt), [])
        if method == "should_prune" and peer.rank:  # all ranks must hear the same
            if past.asked >= len(verdicts):
                return None
            past.asked += 1
            return {"value": verdicts[past.asked - 1]}
        try:
            value = self._conductor.answer(peer.index, method, serialization.decode(arguments))
        except Exception as error:
            return {"error": serialization.encode_error(error)}
        if method == "should_prune":
            verdicts.append(bool(value))
        elif method == "suggest":
            self._note_down(peer.index)
        return {"value": serialization.encode(value)}
