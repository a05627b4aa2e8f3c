"""Which checkpoints stay when the disk budget is tight."""

from hpd.model import actions, events
from hpd.protocol.spec import Checkpoints, FloatRange, Objective, Parameter, StudySpec
from hpd.protocol.wire_structs import Checkpoint, Exit, Report
from hpd.scheduler.state import State
from hpd.scheduler.step import step
from tests.support.scheduling import Scheduler, cpu_machine


def test_no_room_is_left_for_a_size_of_checkpoint_that_has_gone():
    pool, space = Scheduler(cpu_machine(2)), [Parameter(("x",), FloatRange(0, 1))]
    study = pool.submit(
        StudySpec("s", [], "random", [Objective("y")], space, 6, checkpoints=Checkpoints(3))
    )
    study.record.disk.budget = 1000
    for size, value in [(600, 9), (10, 1), (10, 2), (10, 3), (10, 4), (10, 5)]:
        attempt = pool.launches.pop(0).attempt
        saved = Checkpoint(f"/1/trials/{attempt.trial}/step-1", 1, size, is_ours=True)
        pool.write(attempt, Report(1, {"y": value}), saved, Exit(1, 0, None, b""))
    gone = [path for action in pool.emitted(actions.Discard) for path in action.paths]
    assert gone == [f"/1/trials/{trial}/step-1" for trial in (0, 4, 5)]


def test_allotments_at_load_change_nothing_until_a_later_event_and_then_protect_what_is_lent():
    pool, space = Scheduler(cpu_machine(1)), [Parameter(("x",), FloatRange(0, 1))]
    spec = StudySpec("s", [], "random", [Objective("y")], space, 5, checkpoints=Checkpoints(5))
    pool.submit(spec).record.disk.is_shared = True
    paths = [f"/1/trials/{trial}/step-1" for trial in range(3)]
    for value, path in enumerate(paths):
        saved = Checkpoint(path, 1, 100, is_ours=True)
        pool.write(
            pool.launches.pop().attempt, Report(1, {"y": value}), saved, Exit(1, 0, None, b"")
        )
    allotments = {1: (200, ["trials/2"])}
    pool.state = State(pool.store.live_studies())
    assert step(pool.state, events.Allotted(allotments, is_loading=True), 0) == []
    pool.see(cpu_machine(1))
    pool.write(pool.launches.pop().attempt, Exit(1, 1, None, b""))
    assert [action.paths for action in pool.emitted(actions.Discard)] == [[paths[1]]]
    pool.post(events.Allotted({1: (200, [])}))
    assert [action.paths for action in pool.emitted(actions.Discard)] == [[paths[1]], [paths[2]]]
