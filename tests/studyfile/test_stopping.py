"""The `early_terminate` key."""

import jsonschema
import msgspec
import pytest
import yaml

from hpctl.studyfile.schema import study_schema
from hpd.policies.pruners import PRUNERS
from hpd.policies.pruners.base import Pruner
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


@pytest.fixture
def add_rules(monkeypatch):
    class Plateau(Pruner):
        uses_rungs = False

    def add_rules():
        monkeypatch.setitem(PRUNERS, "plateau", Plateau)
        monkeypatch.setitem(PRUNERS, "ladder", Pruner)

    return add_rules


@pytest.mark.parametrize("rule", ["plateau", "{type: ladder, max_iter: 9}"])
def test_adding_a_rule_to_the_pruners_adds_it_to_files_and_schema(read, refused, add_rules, rule):
    study = yaml.safe_load(HEAD + rule)
    assert "is not known" in refused(HEAD + rule)
    assert not jsonschema.Draft7Validator(study_schema()).is_valid(study)
    add_rules()
    assert read(HEAD + rule).spec.early_terminate.type in rule
    jsonschema.validate(study, study_schema())


def test_a_new_rule_takes_the_keys_of_rungs_only_if_it_uses_rungs(read, refused, add_rules):
    add_rules()
    assert read(HEAD + "plateau").spec.early_terminate == EarlyTerminate("plateau", 1)
    assert read(HEAD + "{type: ladder, max_iter: 9}").spec.early_terminate.rungs == (1, 3)
    assert "does not go with `type: plateau`" in refused(HEAD + "{type: plateau, eta: 2}")


@pytest.mark.parametrize("metric", ["", "metric: [loss, val_loss]"])
def test_a_rule_needs_exactly_one_metric(refused, metric):
    assert "Name exactly one" in refused(f"command: x\nearly_terminate: asha\n{metric}")
