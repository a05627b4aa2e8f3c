"""The daemon's stand-ins for the agents on a cluster's nodes. Each outlasts any one link."""

import contextlib
import logging
import math
import time
from collections.abc import Iterable

import anyio.lowlevel
from anyio.abc import ByteStream, TaskGroup
from msgspec import Raw, msgpack
from msgspec.structs import replace

import hpd
from hpd.agent.attempt_folders import prepare_folders, set_progress_aside
from hpd.agent.attempt_spec import Job
from hpd.agent.interface import Agent, AgentAction, Prepare
from hpd.agent.launcher import could_not_start
from hpd.cluster import messages, missing_inputs, shared_fs
from hpd.cluster.engine_interface import Engine
from hpd.cluster.folder_sync import FolderSync
from hpd.cluster.known_nodes import KnownNodes
from hpd.cluster.link import Link
from hpd.cluster.messages import Message, Question, RelayData, RelayOpen, Setup
from hpd.cluster.result_sync import ResultSync
from hpd.model import events
from hpd.model.actions import Discard, Release, Retire
from hpd.model.trial import JOB
from hpd.protocol.daemon_options import Options
from hpd.protocol.hardware import LOCAL, AttemptId, Cards, Hardware, Machine
from hpd.protocol.home import Home
from hpd.protocol.units import parse_duration

log = logging.getLogger(__name__)

_DEFAULT_TIMEOUT = "60s"
#: Seconds that a node has, beyond its timeout, while Ray connects.
_RAY_GRACE = 60.0


class Nodes:
    """Holds the stand-ins, what they share, and the connections from one node to another."""

    def __init__(self, engine: Engine, home: Home, options: Options, tasks: TaskGroup) -> None:
        self.engine, self._options, self._tasks = engine, options, tasks
        self.known_nodes = KnownNodes(home)
        self.sync = FolderSync(home.studies, LOCAL, is_home=True)
        self.folder_id = shared_fs.daemon_folder_id(home)
        self.timeout = parse_duration(options.node_timeout or _DEFAULT_TIMEOUT)
        self._agents: dict[str, RemoteAgent] = {}
        #: By relayed connection, the agents of the trial and of its script.
        self._relayed: dict[int, tuple[RemoteAgent, RemoteAgent]] = {}

    def node(self, name: str) -> "RemoteAgent":
        if name not in self._agents:
            self._agents[name] = RemoteAgent(name, self, self._tasks)
            self.engine.attach(name, self._agents[name])
        return self._agents[name]

    def expected(self) -> dict[str, Hardware]:
        return self.known_nodes.expected() if self._options.ray else {}

    def script_agent(self, study: int) -> "RemoteAgent | None":
        """The agent that runs the study's script, if that has a search of its own."""
        found = self.engine.state.studies.get(study)
        job = found.running.get(JOB) if found and found.controller else None
        return self._agents.get(job.attempt.lease.node) if job else None

    async def pull_search(self, study: int) -> None:
        """Copies the record of a script's search from the node that runs the script."""
        script = self.script_agent(study)
        if script and script.has_joined and script.link and script.folder_id != self.folder_id:
            with contextlib.suppress(OSError):
                await self.sync.pull(script.link, self.engine.folders.search(study))

    def relay(self, origin: "RemoteAgent", message: RelayOpen | RelayData) -> None:
        """Passes on what a trial and its script say to each other."""
        if isinstance(message, RelayOpen) and self.engine.state.running_trial(message.attempt):
            script = self.script_agent(message.attempt.study)
            if script and script.has_joined:
                self._relayed[message.connection] = origin, script
        ends = self._relayed.get(message.connection)
        if ends is None:
            if origin.link and isinstance(message, RelayOpen):
                origin.link.send(RelayData(message.connection, b""))
            return
        other = ends[1] if ends[0] is origin else ends[0]
        if other.link:
            other.link.send(message)
        if isinstance(message, RelayData) and not message.data:
            del self._relayed[message.connection]

    def on_link_broken(self, agent: "RemoteAgent") -> None:
        for connection in [x for x, ends in self._relayed.items() if agent in ends]:
            self.relay(agent, RelayData(connection, b""))
        if [x for x in self._agents.values() if x.has_joined] == [agent]:
            self._wait_for_ray()  # it was the last, and the bridge may take a minute to see why

    def _wait_for_ray(self) -> None:
        for agent in self._agents.values():
            agent.wait_for_ray()


class RemoteAgent(Agent):
    def __init__(self, name: str, cluster: Nodes, tasks: TaskGroup) -> None:
        self.name, self._cluster, self._engine, self._tasks = name, cluster, cluster.engine, tasks
        self.link: Link | None = None
        self.folder_id: str | None = None
        self.has_joined = False
        self.has_gone_silent = False
        self._results: ResultSync | None = None
        self._session = anyio.CancelScope()
        self._one_session_at_a_time = anyio.Lock()
        self._ungreeted: tuple[Link, Setup] | None = None
        self._attempts: set[AttemptId] = set()
        self._undelivered: list[Discard] = []
        #: By study, when it was opened and what its command was then found to need.
        self._needs: dict[int, tuple[float, list[bytes], list[bytes]]] = {}
        #: Actions that wait for their attempt's `StartAttempt` to be sent.
        self._starting: dict[AttemptId, list[AgentAction]] = {}
        self._machine = self._empty_machine("has not joined yet")
        self._engine.post(events.NodeExpected(self._machine))
        self.wait_for_ray()
        self._give_up = tasks.start_soon(self._give_up_at, self._grace_ends)

    async def run_link(self, stream: ByteStream, setup: Setup) -> None:
        """Returns once the link has broken, or the next one has replaced it."""
        self._session.cancel()
        self.has_gone_silent = False
        with anyio.CancelScope() as self._session:
            async with stream, self._one_session_at_a_time, anyio.create_task_group() as tasks:
                link = Link(self._on_message, self._answer, setup.timeout)
                sync, pull_search = self._cluster.sync, self._cluster.pull_search
                self._results = ResultSync(self.name, link, self._engine, sync, pull_search, tasks)
                self._ungreeted = link, setup  # `Hello` must go first, so nothing else may use it
                try:
                    self._engine.attach(self.name, self)
                    await link.run(stream, stream)
                    self.has_gone_silent = True
                    if self.has_joined:
                        log.warning("node %s does not answer", self.name)
                finally:
                    tasks.cancel_scope.cancel()
                    self._on_break(link)

    def wait_for_ray(self) -> None:
        """While Ray itself is out of reach, there is nowhere else for the node's trials to go."""
        self._grace_ends = anyio.current_time() + _RAY_GRACE + self._cluster.timeout

    def on_cannot_join(self, why: str) -> None:
        if not self.has_joined and why != self._machine.away:
            log.warning("node %s %s", self.name, why)
            self._report(replace(self._machine, away=why), time.time())

    def start(self, job: Job, prepare: Prepare) -> None:
        self._attempts.add(job.attempt)
        with contextlib.suppress(OSError):
            set_progress_aside(job)  # or a node with its own disk would fetch it
        if self.link:  # else the next agent there will report that it never began
            self._starting[job.attempt] = []
            self._tasks.start_soon(self._send_start, self.link, job, prepare)

    def adopt(self, attempts: Iterable[AttemptId]) -> None:
        self._attempts, self._starting = set(attempts), {}
        if self._ungreeted:
            (self.link, setup), self._ungreeted = self._ungreeted, None
            studies = list(self._engine.state.studies)
            setup = replace(setup, attempts=list(self._attempts), studies=studies, now=time.time())
            self.link.send(messages.Hello(hpd.__version__, Raw(msgpack.encode(setup))))
            for message in self._undelivered:
                self.link.send(message)
            self._undelivered = []

    def perform(self, action: AgentAction) -> None:
        """Without a link the action is dropped, as the engine repeats what matters in `attach`."""
        match action:
            case Release(attempt):
                self._attempts.discard(attempt)
                if self.link:
                    self.link.send_heartbeat()  # so the next reading is dated after this
            case Retire(study):
                self._needs.pop(study, None)
            case Discard(study) if not self.link and any(x.study == study for x in self._attempts):
                self._undelivered.append(action)
        if not isinstance(action, Discard | Retire) and action.attempt in self._starting:
            self._starting[action.attempt].append(action)
        elif self.link:
            self.link.send(action)

    async def _send_start(self, link: Link, job: Job, prepare: Prepare) -> None:
        try:
            prepare_folders(job)
            await prepare()
            required, empty_folders = await self._needs_of(job)
        except (OSError, ValueError) as error:
            self._engine.post(await could_not_start(job.attempt, error))
            self._starting.pop(job.attempt, None)
            return
        script = self._cluster.script_agent(job.attempt.study) if job.is_trial else None
        start = messages.StartAttempt(
            job=job,
            required=required,
            empty_folders=empty_folders,
            folders_to_pull=self._folders_to_pull(job),
            script_folder_id=(script.folder_id or "") if script and script is not self else None,
        )
        for message in (start, *self._starting.pop(job.attempt, ())):
            link.send(message)

    async def _needs_of(self, job: Job) -> tuple[list[bytes], list[bytes]]:
        """The paths that the node must have, and the folders that it may make empty."""
        if self.name == LOCAL:
            return [], []
        study, in_thread = job.attempt.study, anyio.to_thread.run_sync
        opened, required, folders = self._needs.get(study, (None, [], []))
        if opened != job.opened or not job.is_trial:
            required, folders = await in_thread(missing_inputs.named_by_command, job)
            # A script's trials may have another command than the script itself.
            self._needs[study] = job.opened if job.is_trial else math.nan, required, folders
        if job.resume:
            targets = await in_thread(missing_inputs.link_targets, job.resume, job.trial_dir)
            required = required + targets
        return required, folders

    def _folders_to_pull(self, job: Job) -> list[str]:
        folders = [job.trial_dir] if job.attempt.number else []
        if job.search and job.attempt.number and not job.is_trial:
            folders.append(job.search)
        resume, study = job.resume or "", self._engine.folders.study(job.attempt.study)
        is_of_another_trial = not resume.startswith(f"{job.trial_dir}/")
        if resume.startswith(f"{study}/") and is_of_another_trial:
            folders.append(resume)
        return folders

    def _on_message(self, message: Message) -> None:
        assert self._results is not None
        match message:
            case messages.Welcome(folder_id):
                self.folder_id = folder_id
                self._results.shares_disk = folder_id == self._cluster.folder_id
            case events.Seen(machine, asked_at):
                if not self.has_joined:
                    log.info("node %s has joined", self.name)
                    self._cluster.known_nodes.on_joining(machine)
                self.has_joined, self._grace_ends = True, 0.0
                self._give_up.cancel()
                # What trials write there ends up on the daemon's disk.
                fault = machine.disk_fault or self._engine.disk.shortage()
                self._report(replace(machine, disk_fault=fault), asked_at)
            case events.Journaled() | events.Lost() | messages.NewOutput():
                self._results.on_message(message)
            case events.Noted() | events.InputsChanged():
                self._engine.post(message)
            case messages.LogLine(level, text):
                log.log(level, "on node %s: %s", self.name, text)
            case RelayOpen() | RelayData():
                self._cluster.relay(self, message)

    async def _answer(self, question: Question) -> object:
        match question:
            case messages.ListFiles() | messages.ReadFiles():
                return await self._cluster.sync.answer(question)
            case messages.GetCode(study) if study in self._engine.state.studies:
                return self._engine.db.code(study)
        raise ValueError(f"the daemon cannot answer {type(question).__name__}")

    def _report(self, machine: Machine, asked_at: float) -> None:
        self._machine = machine
        self._engine.post(events.Seen(machine, asked_at))

    def _empty_machine(self, why: str) -> Machine:
        expected = self._cluster.expected().get(self.name)
        return Machine(self.name, 0, 0, Cards(), 0, away=why, expected=expected)

    def _on_break(self, link: Link) -> None:
        self.link = self._results = None
        self._cluster.on_link_broken(self)
        if self.has_joined:
            self.has_joined, deadline = False, link.heard_at + self._cluster.timeout
            self._give_up = self._tasks.start_soon(self._give_up_at, deadline)
            self._report(replace(self._machine, away="does not answer"), time.time())

    async def _give_up_at(self, deadline: float) -> None:
        """Takes the node for lost, and later stops expecting it. Its joining cancels this."""
        while anyio.current_time() < (until := max(deadline, self._grace_ends)):
            await anyio.sleep_until(until)
        await anyio.lowlevel.checkpoint_if_cancelled()  # it may have joined as the sleep ended
        why = self._machine.away or ""
        why = "has left" if why == "does not answer" else why
        log.warning("node %s %s, so its trials run again elsewhere", self.name, why)
        self._session.cancel()  # an agent that is just joining was told to adopt them
        expected_for = self._cluster.known_nodes.on_leaving(self.name)
        self._report(self._empty_machine(why), time.time())
        for attempt in sorted(self._attempts):
            self._engine.post(events.Lost(attempt, f"its node {why}", blameless=True))
        await anyio.sleep(expected_for + 1)
        if self._machine.expected:
            self._report(self._empty_machine(self._machine.away or ""), time.time())
