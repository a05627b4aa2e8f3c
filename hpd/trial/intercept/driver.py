"""The driver's loop: asks hpd for trials, answers them, and hands each result to the script."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import re
import selectors
import sys
from typing import Any, Protocol

from hpd.trial import intercept, oom, sockets, wire
from hpd.trial.constants import CONTEXT
from hpd.trial.intercept import rng_state, search_calls, search_record, serialization
from hpd.trial.intercept.connection import Line
from hpd.trial.intercept.trial_files import TrialFiles
from hpd.trial.timeout_clock import TICK, RunningClock

#: A launcher's, which would mislead ranks that hpd starts.
_OF_RANKS = re.compile(r"TORCHELASTIC_|PET_|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_PORT$")


class TrialFailed(Exception):
    """A trial's process ended without a result."""


class TrialStopped(TrialFailed):
    """hpd has pruned or cancelled it."""


class Conductor(Protocol):
    """A library's side of a search. Trials are known by their index in it."""

    objective: object

    def describe(self) -> dict[str, Any]:
        """Fields of the `searching` entry."""

    def limit(self, begun: int) -> int | None:
        """How many trials are wanted in all."""

    def resume(self, start: Any, saved: dict[int, Any]) -> None:
        """From what `save` gave in an earlier run."""

    def save(self, index: int | None) -> Any:
        """A trial as it stands, or with None, all that there was before the first."""

    def begin(self, index: int) -> None: ...

    def answer(self, index: int, method: str, arguments: Any) -> Any: ...

    def tell(self, index: int, values: Any, error: Exception | None) -> None: ...


def drive(conductor: Conductor, timeout: float | None) -> None:
    """Returns, or raises, once the search is over and the script has a lease again."""
    path = f"{intercept.folder}/driver.sock"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        listener = stack.enter_context(sockets.listen(path))
        stack.callback(os.unlink, path)
        shim = Line(stack.enter_context(sockets.connect(os.environ["HPD_CHANNEL"])))
        loop = _Loop(conductor, timeout, shim, stack)
        loop.watch(listener, lambda: loop.welcome(listener.accept()[0]))
        opening = _opening(conductor, loop.limit)
        loop.files = stack.enter_context(contextlib.closing(TrialFiles(opening["objectives"])))
        shim.post(wire.Searching(**opening))
        try:
            loop.run()
        except Exception:
            loop.come_back()
            loop.abandon()
            raise
        loop.come_back()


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


def _opening(conductor: Conductor, limit: int | None) -> dict[str, Any]:
    _, cwd, env = intercept.start
    ranks = env.get("WORLD_SIZE", "") if env.get("HPD_GROUP") else ""
    return {
        "search": search_calls.count,
        "limit": limit,
        "held": give_back_memory(),
        "is_command": intercept.is_the_command(),
        "argv": intercept.arguments(),
        "cwd": cwd,
        "env": {os.fsencode(k): os.fsencode(x) for k, x in env.items() if not _OF_RANKS.match(k)},
        "ranks": int(ranks) if ranks.isdigit() else 1,
        **conductor.describe(),
    }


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


class _Loop:
    files: TrialFiles

    def __init__(
        self, conductor: Conductor, timeout: float | None, shim: Line, stack: contextlib.ExitStack
    ) -> None:
        self._conductor, self._timeout, self._shim = conductor, timeout, shim
        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._log = f"log-{search_calls.count}"
        self._peers: list[_Peer] = []
        self._news: dict[str, Any] | None = None
        self._serial = self._begun = 0
        self._told: set[int] = set()
        self._results: dict[int, dict[str, Any]] = {}
        self._verdicts: dict[tuple[int, int], list[Any]] = {}  # on pruning, by index and attempt
        self._pasts: dict[tuple[int, int, int], _Past] = {}  # by index, attempt and rank
        self._borrower: int | None = None  # the trial that goes on with the script's generators
        self._clock, self._spent = RunningClock(), 0.0
        self._since: float | None = None
        self._warned = False
        if search_record.has(self._log):
            self._resume()
        else:
            search_record.write(self._log, conductor.save(None))
        self.limit = self._wanted()
        stack.callback(self._hang_up)

    def run(self) -> None:
        self.watch(self._shim.socket, self._read_news)
        self._shim.post(wire.Listen())
        while not self._is_over():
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

    def come_back(self) -> None:
        self._shim.post(wire.Returning())
        while True:
            self._shim.post(wire.Listen())
            news = self._shim.receive()
            if news["search"] == search_calls.count and news["may_return"]:
                with contextlib.suppress(Exception):
                    sys.stdout.flush()
                self._shim.post(wire.Returned())
                return

    def abandon(self) -> None:
        """The trials that were running have been cancelled."""
        for index in set(range(self._begun)) - self._told:
            with contextlib.suppress(Exception):
                self._conductor.answer(index, "abandon", ())
                self._note_down(index, told=True)

    def watch(self, source: Any, action: Any) -> None:
        self._selector.register(source, selectors.EVENT_READ, action)

    def welcome(self, sock: Any) -> None:
        self._peers.append(_Peer(Line(sock)))
        self.watch(sock, functools.partial(self._read_peer, self._peers[-1]))

    def _hang_up(self) -> None:
        for peer in self._peers:
            peer.line.socket.close()

    def _resume(self) -> None:
        start, *entries = search_record.read(self._log)
        search_record.write(self._log, start, *entries)  # without a torn end
        for entry in entries:
            self._spent = entry["elapsed"]
            if entry.get("told"):
                self._told.add(entry["index"])
            elif "result" in entry:
                self._results[entry["index"]] = entry["result"]
        saved = {entry["index"]: entry["saved"] for entry in entries}
        self._begun = len(saved)
        self._conductor.resume(start, saved)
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
        entry = {"index": index, "saved": self._conductor.save(index), "elapsed": self._elapsed()}
        search_record.append(self._log, {**entry, **more}, sync=bool(more))

    def _ask_for(self, heard: list[int]) -> None:
        if heard or self._wanted() != self.limit:
            self._serial, self.limit = self._serial + 1, self._wanted()
            self._shim.post(wire.Wanted(self._serial, self.limit, heard))

    def _read_news(self) -> None:
        for news in self._shim.read_some():
            self._shim.post(wire.Listen())
            if news["search"] == search_calls.count and not news["may_return"]:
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
        if news["serial"] == self._serial:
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
        try:
            values = serialization.decode(result.get("values"))
            with self.files.of(ended["trial"], values):
                self._conductor.tell(index, values, error)
        finally:
            self._note_down(index, told=True)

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
            elif message["type"] == "warn" and not self._warned:
                self._warned = True
                print(f"hpd: {message['text']}", file=sys.stderr)
            elif message["type"] != "warn":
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
        trial, peer.attempt, peer.rank = message["who"]
        peer.index = trial - self._news["first"] if self._news else -1
        if not 0 <= peer.index < self._begun or peer.index in self._told:
            return None
        past = self._pasts.setdefault((peer.index, peer.attempt, peer.rank), _Past())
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
        if message["type"] == "hello":
            if self._borrower is None and self._begun - len(self._told) == 1 and not peer.rank:
                self._borrower = index
            states = serialization.encode(rng_state.states(self._conductor.objective))
            is_only = self._borrower == index and not os.environ.get("HPD_GROUP")
            return {"index": index, "states": states, "goes_on": is_only}
        if message["type"] == "result":
            self._results[index] = {**message, "attempt": peer.attempt}
            self._note_down(index, result={**self._results[index], "states": None})
            return {}
        return self._answer(peer, past, message["method"], message["arguments"])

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
        elif method.startswith("suggest"):
            self._note_down(peer.index)
        return {"value": serialization.encode(value)}
