"""The `early_terminate` key."""

import msgspec
import pytest

from hpctl.studyfile import early_terminate
from hpd.protocol.spec import EarlyTerminate, StudySpec

HEAD = "command: x\nmetric: loss\nearly_terminate: "


@pytest.mark.parametrize(
    ("text", "rungs"),
    [
        ("{type: hyperband, min_iter: 3}", (3, 9, 27, 81)),
        ("{Type: HyperBand, Min-Iter: '2', eta: 1.5}", (2, 3, 4, 6)),
        ("{type: hyperband, max_iter: 27, s: 2}", (3, 9)),
        ("{type: hyperband, max_iter: 10, s: 5, eta: 2}", (1, 2, 5)),
        ("{type: hyperband, min_iter: 2, max_iter: 18}", (2, 6)),
        ("{type: hyperband, min_iter: 2, max_iter: 27, s: 3}", (1, 3, 9)),
        ("{type: asha, min_iter: 2, max_iter: 27, s: 3}", (3, 9)),
        ("{type: asha, min_iter: 2, eta: 4}", (2, 8, 32, 128)),
        ("{type: asha, eta: 1e300}", (1,)),
        ("asha", (1, 3, 9, 27)),
    ],
)
def test_rungs_are_counted_up_from_min_iter_or_down_from_max_iter(read, text, rungs):
    rule = read(HEAD + text).spec.early_terminate
    assert (rule.min_iter, rule.rungs[:4]) == (rungs[0], rungs)


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("{type: median, min_iter: 5}", EarlyTerminate("median", 5)),
        (
            "{type: hyperband, max_iter: 8, s: 1, eta: 2}",
            EarlyTerminate("hyperband", 4, (4,), 2.0, strict=True),
        ),
        ("off", None),
    ],
)
def test_a_rule_reaches_the_daemon_whole(read, text, rule):
    sent = msgspec.msgpack.encode(read(HEAD + text).spec)
    assert msgspec.msgpack.decode(sent, type=StudySpec).early_terminate == rule


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("true", "Write a rule, such as"),
        ("{min_iter: 3}", "no `type`"),
        ("{type: hyperbnad, min_iter: 3}", "Did you mean `hyperband`?"),
        ("hyperband", "needs `min_iter`, or `max_iter` and `s`"),
        ("{type: hyperband, max_iter: 27}", "needs `min_iter`, or `max_iter` and `s`"),
        ("{type: hyperband, min_iter: 1, s: 2}", "down from `max_iter`"),
        ("{type: hyperband, max_iter: 2, s: 2}", "leaves no rung"),
        ("{type: asha, min_iter: 9, max_iter: 3}", "leaves no rung"),
        ("{type: asha, min_iter: 0}", "at least 1"),
        ("{type: asha, min_iter: 1.5}", "a whole number"),
        ("{type: asha, eta: 1}", "above 1"),
        ("{type: asha, strict: very}", "true or false"),
        ("{type: asha, grace_period: 2}", "Did you mean `min_iter`?"),
        ("{type: median, eta: 2}", "does not go with `type: median`"),
    ],
)
def test_a_bad_rule_is_refused_at_its_line(refused, text, message):
    refusal = refused(HEAD + text)
    assert refusal.startswith("s.yaml:3: early_terminate")
    assert message in refusal


def test_a_newly_registered_rule_is_accepted(read, refused, monkeypatch):
    rules = early_terminate.stopping_rules() | {"plateau": False, "ladder": True}
    monkeypatch.setattr(early_terminate, "stopping_rules", lambda: rules)
    assert read(HEAD + "plateau").spec.early_terminate == EarlyTerminate("plateau", 1)
    assert read(HEAD + "{type: ladder, max_iter: 9}").spec.early_terminate.rungs == (1, 3)
    assert "does not go with `type: plateau`" in refused(HEAD + "{type: plateau, eta: 2}")


@pytest.mark.parametrize("metric", ["", "metric: [loss, val_loss]"])
def test_a_rule_needs_exactly_one_metric(refused, metric):
    assert "Name exactly one" in refused(f"command: x\nearly_terminate: asha\n{metric}")
