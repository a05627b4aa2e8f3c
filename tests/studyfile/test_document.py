"""Formats, encodings and limits."""

import os

import pytest

from hpctl.studyfile import load
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import FloatRange, Parameter, StudySpec

YAML = """\
name: café
command: train
run_cap: 3
parameters:
  lr: {min: 1e-5, max: 1e-3, log: true}
"""
TOML = """\
name = "café"
command = "train"
run_cap = 3
[parameters]
lr = {min = 1e-5, max = 1e-3, log = true}
"""
JSON = """{"name": "café", "command": "train", "run_cap": 3,
\t"parameters": {"lr": {"min": 1e-5, "max": 1e-3, "log": true}}}
"""
SPEC = StudySpec(
    "café",
    ["train", "${args}"],
    parameters=[Parameter(("lr",), FloatRange(1e-5, 1e-3, log=True))],
    run_cap=3,
)
FORMATS = {"s.yaml": YAML, "sweep": YAML, "s.TOML": TOML, "s.json": JSON}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_every_format_and_encoding_gives_the_same_study(read, name, newline, encoding):
    loaded = read(FORMATS[name].replace("\n", newline).encode(encoding), name)
    assert (loaded.spec, loaded.notes) == (SPEC, [])


@pytest.mark.parametrize("name", FORMATS)
def test_text_pasted_from_a_web_page_is_read(read, name):
    loaded = read("```text\n" + FORMATS[name].replace(" ", "\xa0") + "```\n", name)
    assert loaded.spec == SPEC
    assert loaded.notes[0].startswith(f"{name}:2: no-break spaces")


def test_a_windows_code_page_is_read_with_a_note(read):
    loaded = read(YAML.encode("cp1252"))
    assert loaded.spec == SPEC
    assert "Windows-1252" in loaded.notes[0]


def test_document_markers_do_no_harm(read):
    assert read(f"---\n{YAML}---\n").spec == SPEC


def test_anchors_and_merges_are_followed(read):
    text = "command: x\nparameters:\n  a: &r {min: 1, max: 5}\n  b: *r\n  c: {max: 9, <<: *r}"
    assert [each.domain.high for each in read(text).spec.parameters] == [5, 5, 9]


def test_toml_dates_and_dotted_text_stay_text(read):
    text = f'command = "x"\nparameters = {{day = 2024-01-02, dots = "{"a." * 50}"}}'
    values = [each.domain.value for each in read(text, "s.toml").spec.parameters]
    assert values == ["2024-01-02", "a." * 50]


TOML_LINES = """\
description = '''
[metric]
owner = 1'''
command = [  # ]
  "x",
]
"a.b = c".d = 1
[[metric]]
name = "loss"
[[ metric ]]
name = "val_loss"
unit = "MB"
[parameters.lr]
value = {x = "true"}
"""


def test_messages_about_toml_give_the_line(read):
    assert [": ".join(note.split(": ")[:2]) for note in read(TOML_LINES, "s.toml").notes] == [
        "s.toml:4: command",
        "s.toml:7: a.b = c",
        "s.toml:12: metric[1].unit",
        "s.toml:14: parameters.lr.value.x",
    ]


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
BAD = [
    ("s.yaml", "", "s.yaml: found nothing. Write a study's keys"),
    ("s.yaml", "- a", "s.yaml: found a list."),
    ("s.yaml", "seed: 1\nname: a\nseed: 2", "s.yaml:3: seed: this key is given twice, first on"),
    ("s.yaml", "seed: 1\nSeed: 2", "s.yaml:2: Seed: this key is given twice, first on line 1"),
    ("s.json", '{"a": "\\":",\n"b": {"c": 1,\n"c": 2}}', "s.json:3: b.c: this key is given twice"),
    ("s.toml", "seed = 1\nseed = 2\n", "s.toml:2: this is not valid TOML"),
    ("s.toml", "seed = 1\nseed = 2\n", "given twice"),
    ("s.json", '{"seed": 1,\n"name"}', "s.json:2: this is not valid JSON"),
    ("s.yaml", "metric:\n\tname: a", "Indent with spaces"),
    ("s.yaml", "command: [python, ${args}]", 'put a macro in quotes: "${args}"'),
    ("s.yaml", 'command: "C:\\dir"', "single quotes"),
    ("s.yaml", "a: 1\n---\nb: 2", "s.yaml:3: a second YAML document"),
    ("s.yaml", "a: !!python/tuple [1]", "s.yaml:1: a: the YAML tag '!!python/tuple'"),
    ("s.yaml", "[1]: a", "a key must be text"),
    ("s.yaml", "a: &a [*a]", "`*a` refers to no finished `&a`"),
    ("s.yaml", "name: a\ncommand: \x07", "s.yaml:2: YAML does not allow the character '\\x07'"),
    ("s.yaml", 'command: "a\\0"', "command: the character '\\x00' cannot be passed"),
    ("s.json", '{"command": "\\ud800"}', "command: the character '\\ud800' cannot be passed"),
    ("s.json", '{"\\ud800": 1}', "the character '\\ud800' cannot be passed"),
    ("s.yaml", b"\x89PNG\r\n\x1a\n\x00\x00", "not UTF-8 text"),
    ("s.yaml", "#" * (2**20 + 1), "1 MiB at most"),
    ("s.yaml", LAUGHS, "more than 100,000 items"),
    ("s.yaml", f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 99}]", "more than 4 MiB"),
    ("s.yaml", "[" * 500_000, "nested more than 32 levels"),
    ("s.json", "[" * 50_000 + "]" * 50_000, "nested more than 32 levels"),
    ("s.toml", "a = " + "[" * 500_000, "nested more than 32 levels"),
    ("s.toml", "a." * 400_000 + "a = 1", "nested more than 32 levels"),
    ("s.yaml", "".join(f"x{n}: 1\n" for n in range(999)), "more than 200 keys are unknown"),
    ("s.yaml", "command: x\nseed: " + "9" * 9000, "seed: found 999"),
    ("s.json", '{"command": "x", "seed": ' + "9" * 9000 + "}", "Write a finite number"),
    ("s.toml", 'command = "x"\nseed = 0x' + "f" * 9000, "Write a finite number"),
    ("s.toml", "seed = " + "9" * 9000, "not valid TOML"),
]


@pytest.mark.parametrize(("name", "text", "message"), BAD, ids=[row[2] for row in BAD])
def test_a_bad_document_is_refused_with_its_cause(refused, name, text, message):
    assert message in refused(text, name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "No such file"), (".", "not a regular file"), ("pipe", "not a regular file")],
)
def test_a_path_that_is_not_a_file_is_refused(tmp_path, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Refusal, match=message):
        load(tmp_path / name)
