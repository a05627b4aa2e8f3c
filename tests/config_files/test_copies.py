"""A copy means to any loader what the file did, apart from the values that are set."""

import json
import tomllib

import pytest
import tomlkit
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from hpd.protocol.config_file import ConfigFile
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import Constant, Parameter


def copy(text, values, name="c.yaml"):
    file = ConfigFile(name, text.encode())
    return file.with_values({(key,): value for key, value in values.items()}).decode()


def test_only_the_text_of_the_values_changes():
    text = """\
# é 😀
lr: 1e-5  # tuned
eps: 1e-8
save: no
day: 2024-01-02
seed: 123456789012345678901234567890
out: !ref <root>/x
name: run-${lr}
betas: !!python/tuple [0.9, 0.99]
"""
    expected = text.replace("1e-5", "2.0e-05").replace("[0.9, 0.99]", "[0.9, 0.5]")
    assert copy(text, {"lr": 2e-5, "betas.1": 0.5}) == expected


@pytest.mark.parametrize("name", ["c.yaml", "c.json"])
def test_a_value_keeps_its_type_in_every_loader(name):
    values = [1e-5, 1e22, -3e-7, 2, "1e-5", "no", "010", "null", "", "a: b # c", "\x85😀\n", None]
    values = {f"k{at}": value for at, value in enumerate([*values, True, [1e-5, "on"]])}
    text = copy('{\n\t"k0": 1.0e-3, "kept":1.0e-5\n}', values, name)
    text_for_yaml = text.replace("\t", " ")
    by_omegaconf = OmegaConf.to_container(OmegaConf.create(text_for_yaml))
    for loaded in (json.loads(text), yaml.safe_load(text_for_yaml), by_omegaconf):
        assert loaded.pop("kept") == 1e-5
        assert repr(loaded) == repr(values)


SHARED = """\
lr: &lr 0.1
base: &base
  dropout: 0.1
  eps: 1e-8
  note: a, b ${lr}
  empty:
  inner: &inner {depth: 2, rate: *lr}
same: *base
merged:
  <<: *base
  size: 4
again: [*inner]
"""


@pytest.mark.parametrize(
    "name",
    [
        *("base.dropout", "base.inner.depth", "base.new", "base.inner.rate", "same.dropout"),
        *("same", "same.inner.depth", "merged.dropout", "merged.inner.depth", "again.0.depth"),
    ],
)
def test_setting_one_place_changes_no_other_that_shares_its_mapping(name):
    expected = json.loads(json.dumps(yaml.safe_load(SHARED)))
    *parents, last = name.split(".")
    place = expected
    for key in parents:
        place = place[int(key) if key.isdigit() else key]
    place[last] = 7
    assert repr(yaml.safe_load(copy(SHARED, {name: 7}))) == repr(expected)


def test_an_alias_of_the_very_value_follows_it():
    loaded = yaml.safe_load(copy(SHARED, {"lr": 0.5}))
    assert (loaded["lr"], loaded["same"]["inner"]["rate"]) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("a.b: 1\na: {c: 2}", "a.b", {"a.b": 7, "a": {"c": 2}}),
        ("a.b: 1", "a.c", {"a.b": 1, "a.c": 7}),
        ("m: {v1.5: {x: 1}}", "m.v1.5.x", {"m": {"v1.5": {"x": 7}}}),
        ("l:\n- {n: 1}\n- n: 2\n", "l[1].n", {"l": [{"n": 1}, {"n": 7}]}),
        ("l:\n- 1\n- 2\nb: 1", "l", {"l": 7, "b": 1}),
        ("l:\n-\n- 2", "l.0", {"l": [7, 2]}),
        ("l: [a: 1]", "l.0.b", {"l": [{"a": 1, "b": 7}]}),
        ("a:\nb: 1", "a.c.d", {"a": {"c": {"d": 7}}, "b": 1}),
        ("a: {b, c: }", "a.b", {"a": {"b": 7, "c": None}}),
        ("a: {b: }", "a.c", {"a": {"b": None, "c": 7}}),
        ("a: |\n  x\n\nb: 1", "a", {"a": 7, "b": 1}),
        ("a:\n  t: |+\n    x\n\nb: 1", "a.c", {"a": {"t": "x\n\n", "c": 7}, "b": 1}),
        ("a: |\n  x", "b", {"a": "x", "b": 7}),
        ("a: 1\na: 2", "a", {"a": 7}),
        ("w: {0: 1}", "w.0", {"w": {0: 7}}),
        ("---\na: 1\n...\n", "b", {"a": 1, "b": 7}),
        ("# nothing yet", "b", {"b": 7}),
    ],
)
def test_a_name_finds_its_place(text, name, expected):
    assert yaml.safe_load(copy(text, {name: 7})) == expected


@pytest.mark.parametrize(
    ("text", "name", "value", "expected"),
    [
        ("w:\n  0: 1\n  1: 5", "w", {"0": 1, "2": 3}, {0: 1, 2: 3}),
        ("w:\n  0: 1\n  1: 5", "w.2", 3, {0: 1, 1: 5, 2: 3}),
        ("w: {'0': 1}", "w.1", 3, {"0": 1, "1": 3}),
        ("w: {'0': 1, 1: 2}", "w", {"0": 3, "1": 4}, {"0": 3, 1: 4}),
        ("w: [{'0': 1}]", "w", [{"1": 1}, {"2": 1}], [{"1": 1}, {"2": 1}]),
        ("w: {0.5: a, no: b}", "w", {"0.25": 1, "no": 2}, {0.25: 1, False: 2}),
        ("w:", "w", {"-1": {"true": 1}, "007": "1"}, {-1: {True: 1}, "007": "1"}),
        ("b: &b {0: {x: 1}, 1: 1}\nw: {<<: *b}", "w.0.x", 3, {0: {"x": 3}, 1: 1}),
    ],
)
def test_a_key_has_the_type_of_those_in_the_file(text, name, value, expected):
    assert yaml.safe_load(copy(text, {name: value}))["w"] == expected


@pytest.mark.parametrize("odd", ["\\ud83d\\ude00", "\x7f\x85\u2028", "k" * 2000], ids=len)
def test_json_need_not_be_yaml(odd):
    text = f'{{"{odd}"\n:{{"a": "{odd}", "n": null, "e": {{ }}}}, "x": 1, "x": 1 }}'
    key = json.loads(f'"{odd}"')
    values = {f"{key}.n.0": 2, f"{key}.e.b": {"0": 3}, "x": 4}
    expected = text.replace("null", '{"0": 2}').replace("{ }", '{"b": {"0": 3} }')
    assert copy(text, values, "c.json") == expected.replace("1 }", "4 }")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_encoding_and_line_ends_are_kept(encoding):
    file = ConfigFile("c.yml", "a: é\r\nb:\r\n  c: 1\r\n".encode(encoding))
    expected = 'a: é\r\nb:\r\n  c: 2\r\n  "d": 3\r\n'.encode(encoding)
    assert file.with_values({("b.c",): 2, ("b", "d"): 3}) == expected


def test_a_group_sets_its_own_keys_and_a_mapping_replaces_all():
    file = ConfigFile("c.yaml", b"g: {a: 1, b: 2}\nm: {a: 1, b: 2}\nabsent: 1")
    paths = [("g", "a"), ("m.z",), ("m",), ("absent",)]
    parameters = [Parameter(path, Constant(0)) for path in paths]
    text = file.for_trial(parameters, {"g": {"a": 5}, "m.z": 6, "m": {"a": 5}})
    assert yaml.safe_load(text) == {"g": {"a": 5, "b": 2}, "m": {"a": 5, "z": 6}, "absent": 1}


TOML = """\
top.x = 1 # kept
day = 2024-01-02
[a]
inline = {x = 1}
[[rows]]
x = 1
[[rows]]
x = 2
[a.late]
x = 1
[only.inner]
x = 1
"""


@pytest.mark.parametrize("parent", ["", "top", "a", "a.inline", "rows.1", "a.late", "only"])
@pytest.mark.parametrize("value", [1e-5, {"p": [{"q": "s"}]}])
@pytest.mark.parametrize("key", ["x", "new"])
def test_toml_is_set_in_every_kind_of_table(parent, key, value):
    place = expected = tomllib.loads(TOML)
    for part in filter(None, parent.split(".")):
        place = place[int(part) if part.isdigit() else part]
    place[key] = value
    assert tomllib.loads(copy(TOML, {f"{parent}.{key}".lstrip("."): value}, "c.toml")) == expected


SCALARS = (
    st.booleans() | st.integers(-9, 9) | st.floats(-1e30, 1e30) | st.text("a1 :#\n'é", max_size=5)
)
KEYS = st.sampled_from("abc")
VALUES = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=2) | st.dictionaries(KEYS, x), max_leaves=6
)
WRITERS = [
    ("c.yaml", yaml.safe_dump, yaml.safe_load),
    ("c.yaml", lambda x: yaml.safe_dump(x, default_flow_style=None, width=9), yaml.safe_load),
    ("c.yaml", lambda x: yaml.safe_dump(x, default_style="|"), yaml.safe_load),
    ("c.json", json.dumps, json.loads),
    ("c.toml", tomlkit.dumps, tomllib.loads),
]


@settings(max_examples=150)
@given(st.dictionaries(KEYS, VALUES, min_size=1), VALUES, st.sampled_from(WRITERS), st.data())
def test_any_place_of_any_file_can_be_set(content, value, writer, data):
    name, dump, load = writer
    text = dump(content | {"twin": content.get("a", 1)})  # in YAML, an alias
    file = ConfigFile(name, text.encode())
    place = expected = json.loads(json.dumps(load(text)))
    keys = data.draw(st.sampled_from([x for x in file.places() if x != ("a",)]))
    for key in keys[:-1]:
        place = place[key]
    if isinstance(place, dict) and data.draw(st.booleans()):
        keys = (*keys[:-1], "new")
    place[keys[-1]] = value
    assert load(file.with_values({tuple(map(str, keys)): value}).decode()) == expected


def test_leaves_are_listed_as_people_mean_them():
    file = ConfigFile("c.yaml", b"lr: 1e-5\nm: {r: 8, on: [a, '1']}\nt: !ref 3\nn:\ne: []")
    leaves = {"lr": 1e-5, "m.r": 8, "m.on.0": "a", "m.on.1": "1", "t": "!ref 3", "n": None, "e": []}
    assert file.leaves() == leaves


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("c.yaml", b"a: [1\nb: 2", "line 2"),
        ("c.yaml", b"a: 1\n---\nb: 2", "several documents"),
        ("c.yaml", b"a: &a [*a]", "no finished anchor"),
        ("c.yaml", b"just words", "holds no keys"),
        ("c.yaml", b"a: caf\xe9", "Save it as UTF-8"),
        ("c.yaml", b"[" * 100 + b"]" * 100, "nested more than"),
        ("c.yaml", BOMB.encode(), "more than 100,000 items"),
        ("c.json", b'{"a": 1, // why\n}', "as JSON"),
        ("c.json", b"[" * 100 + b"]" * 100, "nested more than"),
        ("c.toml", b"a = ", "as TOML"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(name, text, cause):
    with pytest.raises(Refusal, match=cause):
        ConfigFile(name, text)
