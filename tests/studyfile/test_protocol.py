"""What a loaded study's space, command and units turn into."""

import itertools
import math

import pytest
from scipy.special import betaincinv

from hpd.protocol import units
from hpd.protocol.command import escape, render
from hpd.protocol.grid import grid_point, grid_size
from hpd.protocol.space import value_at
from hpd.protocol.spec import Beta, Choice, Constant, FloatRange, IntRange, Normal, Parameter


def walk(*domains):
    parameters = [Parameter((f"p{n}",), domain) for n, domain in enumerate(domains)]
    return [tuple(grid_point(parameters, n).values()) for n in range(grid_size(parameters))]


@pytest.mark.parametrize("sizes", [(), (1,), (2, 2), (3, 1, 4), (2, 3, 2, 5)])
def test_a_grid_gives_every_point_exactly_once(sizes):
    points = walk(*(IntRange(0, size - 1) for size in sizes))
    assert sorted(points) == list(itertools.product(*map(range, sizes)))


def test_a_grid_varies_every_parameter_from_the_start():
    points = walk(Choice(["a", "b", "c"]), IntRange(1, 3), FloatRange(0.1, 0.3, q=0.1))
    assert points[:3] == [("a", 1, 0.1), ("b", 2, 0.2), ("c", 3, 0.3)]


def test_groups_are_nested_in_a_point():
    parameters = [Parameter(("g", "a"), Constant(1)), Parameter(("g.b",), Constant(2))]
    assert grid_point(parameters, 0) == {"g": {"a": 1}, "g.b": 2}


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (Choice([1, 2, 3]), [1, 2, 3]),
        (Choice([1, 2], [0.9, 0.1]), [1, 1, 2]),
        (IntRange(1, 5), [1, 3, 5]),
        (IntRange(1, 200, log=True), [1, 10, 200]),
        (FloatRange(1e-5, 1e-3, log=True), [1e-5, 1e-4, 1e-3]),
        (FloatRange(10.0, 90.0, q=16), [16, 48, 80]),
        (Normal(10.0, 1.0, q=1), [4, 10, 16]),
        (Normal(0.0, 0.1, log=True), [math.exp(-0.6), 1.0, math.exp(0.6)]),
        (Beta(2.0, 2.0, q=0.25), [0.0, 0.5, 1.0]),
        (Beta(q=0.6), [0.0, 0.6, 0.6]),
    ],
)
def test_positions_run_from_the_lowest_value_to_the_highest(domain, values):
    found = [value_at(domain, position) for position in (0, 0.5, 1)]
    assert found == pytest.approx(values, rel=1e-3)
    assert list(map(type, found)) == list(map(type, values))


@pytest.mark.parametrize("a", [0.001, 0.5, 1, 7, 1000])
@pytest.mark.parametrize("b", [0.001, 0.5, 2, 1000])
def test_a_beta_distribution_has_the_quantiles_that_scipy_gives(a, b):
    for position in (0.001, 0.2, 0.45, 0.9, 0.999):
        expected = betaincinv(a, b, position)
        assert value_at(Beta(a, b), position) == pytest.approx(expected, rel=1e-6, abs=1e-300)


def argv(command, params):
    return render(command, params, trial_dir="/t", params_file="/t/p.json", env={"X": "x y"})


@pytest.mark.parametrize(
    ("word", "words"),
    [
        ("${args}", ["--on=True", "--off=False", "--g={'a': 1}"]),
        ("${args_no_equals}", ["--on", "True", "--off", "False", "--g", "{'a': 1}"]),
        ("${args_no_hyphens}", ["on=True", "off=False", "g={'a': 1}"]),
        ("${args_no_boolean_flags}", ["--on", "--g={'a': 1}"]),
        ("${args_append_hydra}", ["+on=True", "+off=False", "+g={'a': 1}"]),
        ("${args_override_hydra}", ["++on=True", "++off=False", "++g={'a': 1}"]),
        ("${args_json}", ['{"on": true, "off": false, "g": {"a": 1}}']),
        ("${args_json_file}", ["/t/p.json"]),
        ("${trial_dir}/${g.a}", ["/t/1"]),
        ("${envvar:X}${envvar:UNSET}", ["x y"]),
        ("$${on}", ["${on}"]),
    ],
)
def test_a_macro_gives_its_words(word, words):
    assert argv([word], {"on": True, "off": False, "g": {"a": 1}}) == words


@pytest.mark.parametrize("text", ["", "a b", "'\"", "a\nb", "$(x); y", "${trial_dir}", "$${p}"])
def test_a_value_is_always_one_unchanged_argument(text):
    assert argv(["${p}", "${args}", escape(text)], {"p": text}) == [text, f"--p={text}", text]


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_size, "6GiB", 6 * 2**30),
        (units.parse_size, " 1.5 gb", 1_500_000_000),
        (units.parse_size, "512m", 2**29),
        (units.parse_duration, "90", 90),
        (units.parse_duration, "1.5 Hours", 5400),
        (units.parse_duration, "1d 1h30m", 91_800),
    ],
)
def test_quantities_are_read(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize("parse", [units.parse_size, units.parse_duration])
@pytest.mark.parametrize("text", ["", "0m", "-1m", "1.2.3", "1:30", "6 parsecs"])
def test_a_bad_quantity_is_an_error_that_shows_the_form(parse, text):
    with pytest.raises(ValueError, match="Write"):
        parse(text)


@pytest.mark.parametrize(
    ("show", "value", "text"),
    [
        (units.format_size, 512, "512 B"),
        (units.format_size, 1.5 * 2**30, "1.5 GiB"),
        (units.format_duration, 1.26, "1.3s"),
        (units.format_duration, 59.97, "1m00s"),
        (units.format_duration, 5400, "1h30m"),
    ],
)
def test_quantities_are_shown(show, value, text):
    assert show(value) == text
