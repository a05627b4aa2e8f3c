"""What the daemon may count on from an agent, whether it is local or at the end of a link."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import anyio
import psutil
import pytest
from anyio.abc import UNIXSocketStream
from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from hpd.agent.attempt_spec import Job
from hpd.agent.gpus.selection import open_reader
from hpd.agent.local import LocalAgent
from hpd.agent.runtime_copy import Runtimes
from hpd.agent.snapshot import create
from hpd.cluster.membership import Cluster
from hpd.cluster.messages import Offer
from hpd.model.actions import AskToPause, Discard, Release, Retire, Send, Stop, Supervision
from hpd.model.events import Journaled, Lost, Seen
from hpd.model.lease import Lease
from hpd.model.phase import Running
from hpd.protocol.daemon_options import Options
from hpd.protocol.hardware import LOCAL, AttemptId
from hpd.protocol.home import Home
from hpd.protocol.spec import Objective, StudySpec, Submitter
from hpd.protocol.wire_structs import Asking, Busy, Exit, Pausing, Report, Start, Verdict
from hpd.scheduler.state import State
from hpd.store.disk_space import Disk
from hpd.store.folders import Folders
from tests.support.bench import is_alive

pytestmark = pytest.mark.anyio

OPTIONS = Options(cpus=3, simulate_gpus="2x8GiB")
LEASE = Lease("", (), 1, 0)
HELD = "import hpd; hpd.report(step=1, loss=1); wait_for('go'); hpd.report(step=2, loss=2)"


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def until(condition):
    with anyio.fail_after(60):
        while not (result := condition()):
            await anyio.sleep(0.01)
    return result


class Daemon:
    """Takes the engine's part, and only notes what it is told."""

    def __init__(self, bench, is_remote):
        self.bench, self._is_remote, self.home = bench, is_remote, Home(str(bench.home))
        os.makedirs(self.home.studies)
        self.folders, self.disk = Folders(self.home), Disk(self.home, None)
        self.runtimes = Runtimes(self.home.runtimes)
        self.state = State()
        self.state.running_trial = self._running_trial
        self.adopted, self.events, self.announced = [], [], 0
        #: What the engine still has to do as a node is attached.
        self.pending = lambda agent: None

    @contextlib.asynccontextmanager
    async def running(self, *adopted):
        self.adopted, self.events = adopted, []
        async with anyio.create_task_group() as tasks, contextlib.AsyncExitStack() as stack:
            await (self._start_remote(tasks, stack) if self._is_remote else self._start(tasks))
            await until(lambda: self.told(Seen))
            yield self.agent
            tasks.cancel_scope.cancel()

    async def _start(self, tasks):
        source = await open_reader(None, OPTIONS.simulate_gpus, {})
        agent = LocalAgent(LOCAL, self.home, self.runtimes, source, self.disk, OPTIONS, tasks, self)
        await agent.join(lambda: self.attach(LOCAL, agent))

    async def _start_remote(self, tasks, stack):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "hpd.cluster.agent_server"]
            server = subprocess.Popen(command, stdin=theirs.fileno(), env=self.bench.env)
        stack.callback(server.wait)
        stack.callback(server.kill)
        cluster = Cluster(self, self.home, OPTIONS, self.runtimes, tasks)
        offer = Offer("id", "far", "10.0.0.2", 8, alive=["id"])
        cluster.on_offer(offer, await UNIXSocketStream.from_socket(ours))

    def attach(self, name, agent):
        self.pending(agent)
        self.agent = agent
        agent.adopt(self.adopted)

    def post(self, event):
        self.events.append(event)

    def on_output(self, attempt):
        self.announced += 1

    def job_of(self, attempt):
        return None

    def _running_trial(self, attempt):
        record = SimpleNamespace(entries_applied=0, started=True)
        return None, SimpleNamespace(attempt=record, phase=Running(), resume=None)

    def job(self, script, trial=0, **more):
        self.bench.write(f"train{trial}.py", script)
        attempt, command = AttemptId(1, trial, 0), [sys.executable, f"train{trial}.py"]
        env = {os.fsencode(name): os.fsencode(x) for name, x in self.bench.env.items()}
        return Job(
            attempt=attempt,
            spec=StudySpec("study", command, objectives=[Objective("loss")]),
            submitter=Submitter(
                str(self.bench.work), env | {b"HPD_HOME": os.fsencode(self.home.path)}, 0o022
            ),
            opened=time.time(),
            params={"x": 0.5},
            lease=LEASE,
            is_one_of_several=True,
            trial_dir=self.folders.trial(1, trial),
            params_file=self.folders.params_file(1, trial),
            log=self.folders.log(attempt),
            **more,
        )

    def told(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def entries(self, job, kind=object):
        ours = [x.entry for x in self.told(Journaled) if x.attempt == job.attempt]
        return [entry for entry in ours if isinstance(entry, kind)]

    async def first(self, job, kind):
        return (await until(lambda: self.entries(job, kind)))[0]


@pytest.fixture(params=["local", "remote"])
def daemon(bench, request):
    return Daemon(bench, request.param == "remote")


async def test_it_tells_of_its_machine_and_of_an_attempt_from_start_to_exit(daemon):
    script = "import hpd; print('hi'); wait_for('go'); hpd.report(loss=hpd.params()['x']); exit(3)"
    job = daemon.job(script)
    async with daemon.running() as agent:
        machine = daemon.told(Seen)[0].machine
        assert (machine.cpus, len(machine.gpus.cards), machine.away) == (3, 2, None)
        agent.start(job, checkpoint)
        await until(lambda: daemon.announced and Path(job.log).read_text() == "hi\n")
        daemon.bench.touch("go")
        assert (await daemon.first(job, Exit)).status == 3
        start, *_, end = entries = daemon.entries(job)
        assert (type(start), start.cold, type(end)) == (Start, None, Exit)
        assert [x.number for x in daemon.told(Journaled)] == list(range(len(entries)))
        assert daemon.entries(job, Report) == [Report(None, {"loss": 0.5})]

        assert list(daemon.bench.home.rglob("*.journal"))
        agent.perform(Discard(1, [job.trial_dir]))
        agent.perform(Retire(1))
        agent.perform(Release(job.attempt, LEASE))
        await until(lambda: not list(daemon.bench.home.rglob("*.journal")))
        assert os.path.isdir(job.trial_dir)  # it is the daemon's own, and no copy


async def test_an_attempt_is_stopped_paused_and_pruned_when_it_is_told_to_be(daemon):
    saving = """
    import hpd, itertools
    hpd.last_checkpoint()
    for step in itertools.count(1):
        with hpd.checkpoint(step): pass
        hpd.report(step=step, loss=1)
    """
    stopped, paused, unborn = daemon.job(HELD), daemon.job(saving, 1), daemon.job(HELD, 3)
    pruned = daemon.job(HELD, 2, supervision=Supervision(is_judged=True))
    async with daemon.running() as agent:
        for job in (stopped, paused, pruned, unborn):
            agent.start(job, checkpoint)
        agent.perform(Stop(unborn.attempt, ""))
        await daemon.first(pruned, Asking)
        agent.perform(Send(pruned.attempt, "", Verdict(True)))
        await daemon.first(paused, Report)
        agent.perform(AskToPause(paused.attempt, "", True))
        await daemon.first(stopped, Report)
        agent.perform(Stop(stopped.attempt, ""))
        assert (await daemon.first(stopped, Exit)).stopped_for == "request"
        assert (await daemon.first(paused, Exit)).status == 0
        assert daemon.entries(paused, Pausing)
        assert (await daemon.first(pruned, Exit)).status == 0
        await until(lambda: daemon.told(Lost) or daemon.entries(unborn, Exit))


async def test_it_adopts_the_attempts_that_it_is_given_and_ends_any_other(daemon):
    kept, stray, never = (daemon.job(HELD, number) for number in range(3))
    async with daemon.running() as agent:
        for job in (kept, stray):
            agent.start(job, checkpoint)
            await daemon.first(job, Report)
        pid = daemon.entries(stray, Start)[0].pid
    async with daemon.running(kept.attempt, never.attempt):
        await until(lambda: not is_alive(pid))
        daemon.bench.touch("go")
        assert (await daemon.first(kept, Exit)).status == 0
        assert [report.step for report in daemon.entries(kept, Report)] == [1, 2]
        lost = await until(lambda: daemon.told(Lost))
        assert [(x.attempt, x.blameless) for x in lost] == [(never.attempt, True)]
        assert not daemon.entries(stray)


async def test_frozen_code_runs_and_an_attempt_whose_shim_is_killed_is_lost(daemon):
    job = daemon.job("import os; open('pid', 'w').write(str(os.getpid()))\n" + HELD)
    code = create.freeze(job.spec, job.submitter)
    daemon.bench.write("train0.py", "exit('it has been edited')")
    folder = daemon.folders.code(1, code.origin.digest)

    async def unpack():
        create.unpack(code.archive, folder)

    async with daemon.running() as agent:
        agent.start(replace(job, code_folder=folder), unpack)
        await daemon.first(job, Report)
        psutil.Process(daemon.entries(job, Start)[0].pid).kill()
        (lost,) = await until(lambda: daemon.told(Lost))
        assert (lost.attempt, lost.blameless) == (job.attempt, False)
        assert not is_alive(json.loads(daemon.bench.read("pid")))


async def test_orders_that_come_as_it_joins_or_for_an_attempt_that_never_began_do_no_harm(daemon):
    good, bad = daemon.job("print('loss=1')"), daemon.job("", 1)
    daemon.pending = lambda agent: agent.perform(Retire(7))
    async with daemon.running() as agent:
        agent.start(replace(bad, trial_dir="/dev/null/folder"), checkpoint)
        (lost,) = await until(lambda: daemon.told(Lost))
        assert "could not be started" in lost.why
        agent.perform(Stop(bad.attempt, ""))
        agent.perform(Send(bad.attempt, "", Busy()))
        agent.perform(Release(bad.attempt, LEASE))
        agent.start(good, checkpoint)
        assert (await daemon.first(good, Exit)).status == 0
