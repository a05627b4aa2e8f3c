"""Runs a node's agent for a daemon at the other end of a link, which is its standard input.

The process ends when the link breaks. Trials outlive it, as they outlive a daemon.
"""

import collections
import contextlib
import errno
import functools
import logging
import os
import socket
import sys
import time

import anyio
from anyio.abc import TaskGroup, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec.structs import replace

import hpd
from hpd.agent.clock_jumps import LOOP_OPTIONS
from hpd.agent.gpus.readers import GpuReader
from hpd.agent.gpus.selection import open_reader
from hpd.agent.interface import AgentAction, AgentEvent
from hpd.agent.local import LocalAgent
from hpd.agent.preflight import Unfit
from hpd.agent.process_reset import reset_process_state
from hpd.agent.runtime_copy import Runtimes
from hpd.agent.snapshot import create
from hpd.cluster import data_check, messages, saved_file_sync, shared_fs
from hpd.cluster.folder_sync import FolderSync
from hpd.cluster.link import Link
from hpd.cluster.messages import Hello, Message, Question, Setup, StartAttempt
from hpd.cluster.missing_inputs import MissingInputs
from hpd.cluster.script_relay import Relay
from hpd.model.actions import Discard, Release, Retire, Send
from hpd.model.events import Journaled, Seen
from hpd.protocol import async_framing, framing
from hpd.protocol.errors import Refusal
from hpd.protocol.hardware import LOCAL, AttemptId
from hpd.protocol.home import Home, take_lock
from hpd.protocol.wire_structs import Exit, News, Start
from hpd.store.disk_space import Disk
from hpd.store.folders import Folders
from hpd.trial.logfile import read_log

#: Clocks that differ by fewer seconds are taken to agree, as a message's delay may be that long.
_CLOCK_TOLERANCE = 1.0


class AgentServer:
    def __init__(self, setup: Setup, gpus: GpuReader, tasks: TaskGroup) -> None:
        """Raises Refusal or OSError if this machine cannot be a node."""
        self._setup, self._tasks, node, options = setup, tasks, setup.node, setup.options
        self._home = home = Home(setup.home, None if node == LOCAL else node)
        runtimes = Runtimes(home.runtimes)
        if runtimes.current != setup.runtime:
            raise Refusal(
                "its hpd differs from the daemon's. Install the same on both, and restart hpd"
            )
        self._folder_id = shared_fs.node_folder_id(home, setup.folder_id, setup.proof)
        os.makedirs(home.running, exist_ok=True)
        self.link = Link(self._on_message, self._answer, setup.timeout)
        self.link.clock_offset = setup.now - time.time()
        self._folders, self._sync = Folders(home), FolderSync(home.studies, node)
        self._missing = MissingInputs()
        self._relay = Relay(self.link, home.running, self._folders, tasks)
        disk = Disk(home, options.min_free_disk)
        self._agent = LocalAgent(node, home, runtimes, gpus, disk, options, tasks, self)
        self._before_adoption: list[Message] | None = []
        self._seen: Seen | None = None
        self._news_locks = collections.defaultdict[int, anyio.Lock](anyio.Lock)

    @property
    def _has_copies(self) -> bool:
        """Checked each time, since the daemon's own folder may have been mounted over them."""
        is_own = self._folder_id != self._setup.folder_id
        return is_own and shared_fs.has_id(self._home, self._folder_id)

    async def join(self) -> None:
        while take_lock(f"{self._home.running}/agent.lock") is None:  # its predecessor has it
            await anyio.sleep(0.05)
        self.link.send(messages.Welcome(self._folder_id))
        await self._agent.join(self._adopt)

    def _adopt(self) -> None:
        self._agent.adopt(self._setup.attempts)
        for attempt in self._setup.attempts:
            if os.path.exists(self._relay.path(attempt)):
                self._relay.listen(attempt)
        for study in self._folders.numbers() - set(self._setup.studies):
            self._tasks.start_soon(self._delete_copies, study)
        waiting, self._before_adoption = self._before_adoption or [], None
        for message in waiting:
            self._on_message(message)

    def post(self, event: AgentEvent) -> None:
        """Sends the event to the daemon, with its times by the daemon's clock."""
        offset = self.link.clock_offset
        match event:
            case Seen() if not shared_fs.has_id(self._home, self._folder_id):
                self._tasks.cancel_scope.cancel()  # the next process will identify the new disk
                return
            case Seen(machine, asked_at):
                self._seen, unfit = event, machine.unfit | self._missing.reasons()
                event = Seen(replace(machine, unfit=unfit), asked_at + offset)
            case Journaled(entry=Start() | Exit() as entry) if abs(offset) > _CLOCK_TOLERANCE:
                event = replace(event, entry=replace(entry, at=entry.at + offset))
        self.link.send(event)

    def on_output(self, attempt: AttemptId) -> None:
        self.link.send(messages.NewOutput(attempt))

    def _on_message(self, message: Message) -> None:
        match message:
            case _ if self._before_adoption is not None:
                self._before_adoption.append(message)
            case StartAttempt(job):
                relay = None if message.script_folder_id is None else self._relay.path(job.attempt)
                job = replace(job, opened=job.opened - self.link.clock_offset, relay=relay)
                self._agent.start(job, functools.partial(self._fetch, message))
            case Discard(study, paths) if self._has_copies:
                bin = self._folders.set_aside(study, paths)
                self._tasks.start_soon(anyio.to_thread.run_sync, self._folders.empty_bin, bin)
            case Retire(study):
                self._missing.forget(study)
                self._agent.perform(message)
                self._tasks.start_soon(self._delete_copies, study)
            case Send(message=News() as news) if self._has_copies:
                self._tasks.start_soon(self._bring_news, message, news)
            case messages.RelayOpen() | messages.RelayData():
                self._relay.on_message(message)
            case _ if isinstance(message, AgentAction):
                if isinstance(message, Release):
                    self._relay.close(message.attempt)
                self._agent.perform(message)

    async def _bring_news(self, order: Send, news: News) -> None:
        """A script hears of a trial's end once it can read that trial's files."""
        study = order.attempt.study
        async with self._news_locks[study]:  # which keeps them in order
            for ended in news.ended:
                attempt = AttemptId(study, ended.trial, ended.attempt)
                if not os.path.exists(self._folders.log(attempt)):  # else it has run here
                    with contextlib.suppress(OSError):
                        await self._sync.pull(self.link, self._folders.trial(study, ended.trial))
            self._agent.perform(order)

    async def _fetch(self, start: StartAttempt) -> None:
        """Gets what the attempt needs from the daemon. Raises Unfit."""
        job, study = start.job, start.job.attempt.study
        for path in start.empty_folders:
            with contextlib.suppress(OSError, ValueError):
                os.makedirs(path, exist_ok=True)
        if why := self._reported(self._missing.check(study, start.required + start.empty_folders)):
            raise Unfit(why)
        if job.code_folder and not os.path.exists(job.code_folder):
            archive = await self.link.ask(messages.GetCode(study), bytes)
            await anyio.to_thread.run_sync(create.unpack, archive, job.code_folder)
        folders = start.folders_to_pull
        if start.script_folder_id is not None:
            self._relay.listen(job.attempt)
            if job.search and start.script_folder_id != self._folder_id:
                folders = [*folders, job.search]
        try:
            for folder in folders if self._has_copies else ():
                await self._sync.pull(self.link, folder)
            if job.is_one_of_several and job.attempt.number:
                trial = self._folders.study(study), job.attempt.trial, job.submitter.cwd
                await anyio.to_thread.run_sync(saved_file_sync.restore, *trial)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise Unfit(self._reported(self._missing.on_full_disk(study))) from error

    def _reported(self, why_unfit: str | None) -> str | None:
        """The scheduler must know it before the attempt ends, or it would send the trial back."""
        if why_unfit and self._seen:
            self.post(self._seen)
        return why_unfit

    async def _delete_copies(self, study: int) -> None:
        await self._agent.wait_for_adoption(study)
        if self._has_copies and not self._agent.has_attempts(study):  # it may have been retried
            bin = self._folders.set_study_aside(study)
            await anyio.to_thread.run_sync(self._folders.empty_bin, bin)

    async def _answer(self, question: Question) -> object:
        match question:
            case messages.ListFiles() | messages.ReadFiles():
                return await self._sync.answer(question)
            case messages.ReadLog(attempt, offset):
                return read_log(self._folders.log(attempt), offset, 2**20)
            case messages.CheckFiles(study, paths, error):
                return self._reported(self._missing.check(study, paths, error))
            case messages.ListData(study, inputs):
                record = f"{self._folders.study(study)}/inputs/{self._setup.node}/{inputs}"
                return await anyio.to_thread.run_sync(data_check.fingerprints, record)
            case messages.RejectData(study, path):
                return self._reported(self._missing.on_other_data(study, path))
            case messages.CollectOutputs(attempt):
                folder = self._folders.study(attempt.study)
                await anyio.to_thread.run_sync(saved_file_sync.collect, folder, attempt.trial)
                return None
        raise ValueError(f"an agent cannot answer {type(question).__name__}")


class _LogForwarder(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="replace").decode()
        self._link.send(messages.LogLine(record.levelno, text))


async def _serve(connection: socket.socket) -> str | None:
    """Returns what keeps this machine from being a node, if anything does."""
    async with await UNIXSocketStream.from_socket(connection) as stream:
        incoming = BufferedByteReceiveStream(stream)
        try:
            hello = await async_framing.receive(incoming, Hello)
        except async_framing.GONE:
            return None
        if hello.version != hpd.__version__:
            return f"it has hpd {hpd.__version__}. Install {hello.version} there, as the daemon has"
        setup: Setup = framing.decode(hello.setup, Setup)
        os.environ["HPD_HOME"], options = setup.home, setup.options
        gpus = await open_reader(options.gpus, options.simulate_gpus, os.environ, strict=False)
        async with contextlib.aclosing(gpus), anyio.create_task_group() as tasks:
            try:
                server = AgentServer(setup, gpus, tasks)
            except Refusal as refusal:
                return str(refusal)
            except OSError as error:
                return f"it cannot write {setup.home} ({error.strerror}). Make that folder there"
            forwarder = _LogForwarder(server.link)
            logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[forwarder])
            tasks.start_soon(server.join)
            await server.link.run(incoming, stream)
            tasks.cancel_scope.cancel()
    return None


def main() -> None:
    reset_process_state()
    # Ray asks the kernel to kill its workers first, and trials would inherit that.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("0")
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.exit(anyio.run(_serve, connection, backend_options=LOOP_OPTIONS))


if __name__ == "__main__":
    main()
