"""hpd on one node of a cluster: the local node's code, taking its orders from a distant daemon.

It lasts for one conversation, on its standard input. Trials outlive it as they do a daemon.
"""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import sys
import time
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec.structs import replace

import hpd
from hpd.agent.clocks import LOOP_OPTIONS
from hpd.agent.gpus.selection import open_source
from hpd.agent.job import Job
from hpd.agent.launcher import Frozen, Unfit
from hpd.agent.local import LocalNode
from hpd.agent.process_setup import settle_in
from hpd.agent.runtime_copy import Runtimes
from hpd.agent.snapshot import create
from hpd.cluster import data_check, messages, output_sync, shared_fs
from hpd.cluster.folder_sync import Files
from hpd.cluster.link import Link
from hpd.cluster.messages import Begin, Hello, Message, Question, Terms
from hpd.cluster.missing_inputs import Lacks
from hpd.cluster.script_relay import Relay
from hpd.model import events
from hpd.protocol import framing, streams
from hpd.protocol.attempts import Exit, Start
from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from hpd.protocol.machine import LOCAL, AttemptId
from hpd.store.disk_space import Disk
from hpd.store.folders import Folders
from hpd.trial.logfile import read_log

#: Clocks that are closer than this are taken to agree, as a message's delay would pass for more.
_SAME_TIME = 1.0


class Station:
    def __init__(self, terms: Terms, tasks: TaskGroup) -> None:
        self._terms, self._tasks = terms, tasks
        self._home = Home(terms.home, None if terms.name == LOCAL else terms.name)
        self._place = shared_fs.of_station(self._home, terms.owner, terms.proof)
        os.makedirs(self._home.running, exist_ok=True)
        self.link = Link(self._take, self._answer, terms.patience)
        self.link.lead = terms.now - time.time()
        self._folders, self._files = Folders(self._home), Files(self._home.studies, terms.name)
        self._runtimes, self._lacks = Runtimes(self._home.runtimes), Lacks()
        self._relay = Relay(self.link, self._home.running, self._folders, tasks)
        self._orders: dict[AttemptId, Begin] = {}
        self._early: list[Message] | None = []
        self._seen: events.Seen | None = None

    @property
    def _has_copies(self) -> bool:
        """Asked each time, since the daemon's own folder may be mounted over them."""
        return self._place != self._terms.owner and shared_fs.is_still(self._home, self._place)

    async def serve(self) -> None:
        terms, options = self._terms, self._terms.options
        await self._wait_for_predecessor()
        source = await open_source(options.gpus, options.simulate_gpus, os.environ, strict=False)
        try:
            self._node = node = LocalNode(
                terms.name,
                self._home,
                self._runtimes,
                source,
                Disk(self._home, options.min_free_disk),
                options,
                self._tasks,
                self,
            )
            self.link.send(messages.Welcome(self._place))
            reading = await node.read()
            relayed = [x for x in terms.attempts if os.path.exists(self._relay.path(x))]
            node.adopt(terms.attempts)
            for attempt in relayed:
                self._relay.listen(attempt)
            for study in self._folders.numbers() - set(terms.studies):
                self._tasks.start_soon(self._forget, study)
            early, self._early = self._early or [], None
            for message in early:
                self._take(message)
            self.emit(node.describe(*reading))
            await node.watch()
        finally:
            await source.aclose()

    async def _wait_for_predecessor(self) -> None:
        lock = os.open(f"{self._home.running}/station.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            await anyio.sleep(0.05)

    def emit(self, event: events.Event) -> None:
        send, lead = self.link.send, self.link.lead
        match event:
            case events.Seen() if not shared_fs.is_still(self._home, self._place):
                self._tasks.cancel_scope.cancel()  # the next station looks afresh
            case events.Seen(machine, asked_at):
                self._seen = event
                unfit = machine.unfit | self._lacks.reasons()
                send(messages.Saw(replace(machine, unfit=unfit), asked_at + lead))
            case events.Journaled(attempt, number, entry):
                if isinstance(entry, Start | Exit) and abs(lead) > _SAME_TIME:
                    entry = replace(entry, at=entry.at + lead)
                send(messages.Entered(attempt, number, entry))
            case events.Lost(attempt, why, blameless):
                send(messages.Gone(attempt, why, blameless))
            case events.Noted(study, note):
                send(messages.Remarked(study, note))
            case events.InputsChanged(attempt, changes):
                send(messages.Changed(attempt, changes))

    def on_output(self, attempt: AttemptId) -> None:
        self.link.send(messages.Printed(attempt))

    async def provide(self, job: Job) -> None:
        order = self._orders[job.attempt]
        for path in order.bare:
            with contextlib.suppress(OSError, ValueError):
                os.makedirs(path, exist_ok=True)
        if why := self._shown(self._lacks.check(job.attempt.study, order.needs + order.bare)):
            raise Unfit(why)
        if not self._runtimes.has(job.runtime):
            files = await self.link.ask(messages.GetRuntime(job.runtime), dict[str, bytes])
            self._runtimes.install(job.runtime, files)
        if order.code and not os.path.exists(order.code):
            archive = await self.link.ask(messages.GetCode(job.attempt.study), bytes)
            await anyio.to_thread.run_sync(create.unpack, archive, order.code)
        folders = order.folders
        if order.driver_place is not None:
            self._relay.listen(job.attempt)
            if job.search and order.driver_place != self._place:
                folders = [*folders, job.search]
        try:
            for folder in folders if self._has_copies else ():
                await self._files.pull(self.link, folder)
            if job.one_of_several and job.attempt.number:
                study, trial = self._folders.study(job.attempt.study), job.attempt.trial
                await anyio.to_thread.run_sync(output_sync.adopt, study, trial, job.submitter.cwd)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise Unfit(self._shown(self._lacks.on_full_disk(job.attempt.study))) from error

    def _shown(self, why: str | None) -> str | None:
        if why and self._seen:  # before the attempt's end, or its trial would come straight back
            self.emit(self._seen)
        return why

    def _take(self, message: Message) -> None:
        if self._early is not None:
            self._early.append(message)
            return
        node = self._node
        match message:
            case Begin(job, code):
                self._orders[job.attempt] = message
                relay = None if message.driver_place is None else self._relay.path(job.attempt)
                job = replace(job, opened=job.opened - self.link.lead, driver=relay)
                node.start(job, Frozen(code, _vanished) if code else None)
            case messages.Halt(attempt):
                node.stop(attempt)
            case messages.Pause(attempt, is_asked):
                node.ask_to_pause(attempt, is_asked)
            case messages.Judge(attempt, is_pruned):
                node.judge(attempt, is_pruned)
            case messages.Vouch(attempt):
                node.vouch(attempt)
            case messages.Inform(attempt, news):
                node.inform(attempt, news)
            case messages.Release(attempt, held_cards):
                self._orders.pop(attempt, None)
                self._relay.close(attempt)
                node.release(attempt, held_cards)
            case messages.Discard(study, paths) if self._has_copies:
                bin = self._folders.set_aside(study, paths)
                self._tasks.start_soon(anyio.to_thread.run_sync, self._folders.empty_bin, bin)
            case messages.Forget(study):
                self._lacks.forget(study)
                self._tasks.start_soon(self._forget, study)
            case messages.Dial() | messages.Said():
                self._relay.take(message)

    async def _forget(self, study: int) -> None:
        await self._node.strays_gone(study)
        is_retried = any(attempt.study == study for attempt in self._orders)
        if self._has_copies and not is_retried:
            bin = self._folders.set_study_aside(study)
            await anyio.to_thread.run_sync(self._folders.empty_bin, bin)

    async def _answer(self, question: Question) -> object:
        match question:
            case messages.ListFiles() | messages.ReadFiles():
                return await self._files.answer(question)
            case messages.ReadLog(attempt, offset):
                return read_log(self._folders.log(attempt), offset, 2**20)
            case messages.CheckFiles(study, paths, error):
                return self._shown(self._lacks.check(study, paths, error))
            case messages.ListData(study, inputs):
                record = f"{self._folders.study(study)}/inputs/{self._terms.name}/{inputs}"
                return await anyio.to_thread.run_sync(data_check.read_here, record)
            case messages.RejectData(study, path):
                return self._shown(self._lacks.on_other_data(study, path))
            case messages.CollectOutputs(attempt):
                folder = self._folders.study(attempt.study)
                await anyio.to_thread.run_sync(output_sync.collect, folder, attempt.trial)
                return None
        raise ValueError(f"a station cannot answer {type(question).__name__}")


def _vanished() -> bytes:
    raise OSError("its frozen code was deleted as it started")


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[messages.Logged], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="replace").decode()
        self._send(messages.Logged(record.levelno, text))


async def _converse(line: socket.socket) -> str | None:
    """Says what keeps this machine from being a node, if anything does."""
    async with await UNIXSocketStream.from_socket(line) as stream:
        incoming = BufferedByteReceiveStream(stream)
        try:
            hello = await streams.receive(incoming, Hello)
        except streams.GONE:
            return None
        if hello.version != hpd.__version__:
            return f"it has hpd {hpd.__version__}. Install {hello.version} there, as the daemon has"
        terms: Terms = framing.decode(hello.terms, Terms)
        os.environ["HPD_HOME"] = terms.home
        async with anyio.create_task_group() as tasks:
            try:
                station = Station(terms, tasks)
            except Refusal as refusal:
                return str(refusal)
            except OSError as error:
                return f"it cannot write {terms.home} ({error.strerror}). Make that folder there"
            logging.basicConfig(
                level=logging.INFO, format="%(message)s", handlers=[_Forwarder(station.link.send)]
            )
            tasks.start_soon(station.serve)
            await station.link.run(incoming, stream)
            tasks.cancel_scope.cancel()
    return None


def main() -> None:
    settle_in()
    # Ray asks the kernel to kill its workers first. Trials come before a station.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("0")
    line = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.exit(anyio.run(_converse, line, backend_options=LOOP_OPTIONS))


if __name__ == "__main__":
    main()
