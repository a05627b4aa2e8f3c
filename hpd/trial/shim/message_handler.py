"""What a shim does with each message from the daemon or from the attempt's processes."""

from __future__ import annotations

import contextlib
import os

from hpd.trial import codec, wire
from hpd.trial.shim.connections import Peer
from hpd.trial.shim.supervisor import Supervisor
from hpd.trial.structs import Message

_FROM_DAEMON = (wire.Attach, wire.Stop, wire.Verdict, wire.Busy, wire.News)
#: A trial that has stalled may still send these, so they are no sign of progress.
_INCIDENTAL = (
    *(wire.HasTrained, wire.Waited, wire.Look, wire.Void),
    *(wire.Grouped, wire.OtherRankReport, wire.Uncaught),
)
_OF_SEARCHES = (
    *(wire.Searching, wire.Wanted, wire.Returning),
    *(wire.InPlace, wire.Listen, wire.Returned),
)


class Handler:
    """A question that is not answered or held here is answered with a no."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._journal = supervisor, supervisor.journal
        self._torch_peak = 0
        self._news: wire.News | None = None  # the latest, until the script has it
        self._listener: Peer | None = None

    def __call__(self, peer: Peer, message: Message) -> None:
        supervisor = self._supervisor
        if peer.is_asking or isinstance(message, (wire.Returned, wire.Stage)):
            supervisor.drain_output()  # what was printed before it belongs before it
        if isinstance(message, _FROM_DAEMON):
            self._from_daemon(peer, message)
        elif isinstance(message, _INCIDENTAL):
            self._incidental(peer, message)
        else:
            supervisor.on_activity()
            if isinstance(message, wire.TrialReport):
                self._report(peer, message)
            elif isinstance(message, _OF_SEARCHES):
                self._of_a_search(peer, message)
            elif not supervisor.output.reports.take(message):
                self._of_training(peer, message)
            supervisor.check_parameters()

    def _from_daemon(self, peer: Peer, message: Message) -> None:
        supervisor = self._supervisor
        if isinstance(message, wire.Attach):
            supervisor.connections.daemons.add(peer)
        elif isinstance(message, wire.Stop):
            supervisor.is_unwanted = True
            supervisor.stop()
        elif isinstance(message, wire.Verdict) and message.is_pruned:
            supervisor.early_exit.prune()
        elif isinstance(message, wire.Verdict):
            supervisor.early_exit.go_on()
        elif isinstance(message, wire.Busy):
            supervisor.on_gpu_work()
        elif isinstance(message, wire.News):
            self._news = message
            self._deliver_news()

    def _incidental(self, peer: Peer, message: Message) -> None:
        supervisor, files = self._supervisor, self._supervisor.files
        if isinstance(message, wire.HasTrained):
            peer.answer(self._journal.has_trained)
        elif isinstance(message, wire.Waited):
            supervisor.loop.clock.set_back(message.seconds)
        elif isinstance(message, wire.Void) and files:
            files.void, peer.is_held = message.why, True
            supervisor.stop()
        elif isinstance(message, wire.Look) and files:
            if isinstance(message, wire.Program):
                files.on_program(message.argv, message.cwd, message.missing)
            files.look()
            if files.void:
                peer.is_held = True  # it must not go on to use the file
                supervisor.stop()
        elif isinstance(message, wire.Grouped):
            supervisor.outcome.is_grouped = True
        elif isinstance(message, wire.OtherRankReport):
            supervisor.output.add_of_other_ranks(message.names)
        elif isinstance(message, wire.Uncaught):
            supervisor.outcome.on_exception(peer.pid, message)

    def _report(self, peer: Peer, report: wire.TrialReport) -> None:
        supervisor, before = self._supervisor, self._journal.objective_reports
        if report.run is not None and supervisor.output.is_of_other_trials:
            return
        supervisor.output.reports.take(report)
        if supervisor.reporters and self._journal.objective_reports > before:
            supervisor.reporters.on_report(peer.pid, self._journal.objective_reports)
        if report.may_pause and supervisor.early_exit.pause_if_due(peer):
            return
        can_be_judged = report.is_judged and supervisor.connections.daemons
        if can_be_judged and supervisor.early_exit.hold_for_verdict(peer):
            supervisor.publish()

    def _of_training(self, peer: Peer, message: Message) -> None:
        supervisor, journal = self._supervisor, self._journal
        early_exit = supervisor.early_exit
        if isinstance(message, wire.Note):
            journal.note(message.topic, message.text)
        elif isinstance(message, (wire.Arrived, wire.Doubt)):
            supervisor.parameters.take(message)
        elif isinstance(message, wire.Usage):
            self._torch_peak = max(self._torch_peak, message.torch or 0)
            journal.add_latest(wire.Usage(torch=self._torch_peak))
        elif isinstance(message, wire.Chosen):
            journal.add_latest(message)
        elif isinstance(message, wire.OutOfMemory):
            journal.add_once(message)
        elif isinstance(message, wire.Stage):
            journal.add_stage(message)
            if message.name == "resumable":
                early_exit.pause_point.on_resumable()
        elif isinstance(message, wire.Saving):
            early_exit.pause_point.before_next_checkpoint()
            early_exit.pause_if_due(peer)
        elif isinstance(message, wire.Checkpoint):
            journal.add_in_order(message)
            early_exit.pause_point.on_checkpoint()
            if not supervisor.connections.daemons and journal.flush():
                os.fsync(journal.fd)  # with no daemon to commit it, a power cut could lose it
        elif isinstance(message, wire.MayPause):
            early_exit.pause_point.offer(message)
            early_exit.pause_if_due(peer)
        elif isinstance(message, wire.Resumed):
            journal.add_in_order(message)
        elif isinstance(message, wire.Concluded):
            journal.add_in_order(message)
            if message.state == "pruned":
                early_exit.expect_exit()
        elif isinstance(message, wire.Fault):
            journal.add_in_order(message)
            if message.cause in ("setup", "overruled"):
                supervisor.stop()

    def _of_a_search(self, peer: Peer, message: Message) -> None:
        """These come from a script that runs its own search."""
        if isinstance(message, wire.Listen):
            self._listener = peer
            self._deliver_news()
        elif isinstance(message, wire.Returned):
            self._supervisor.set_searching(False)
        elif isinstance(message, wire.InPlace):
            if not (message.chosen or message.report):  # each trial has the whole timeout
                self._supervisor.set_searching(False)
            self._journal.add_in_order(message)
        else:
            if isinstance(message, wire.Searching):
                self._supervisor.set_searching(message.runs == "forked")
            self._journal.add_in_order(message)
            self._supervisor.publish()  # trials wait for it

    def _deliver_news(self) -> None:
        if self._news and self._listener:
            with contextlib.suppress(OSError):
                self._listener.send(codec.encode(self._news))
            self._news = self._listener = None
