"""From the command in a file to the words of the spec."""

import json

import pytest

PARAMETERS = "run_cap: 1\nparameters: {lr: [1, 2], opt: {parameters: {b: {value: {c: 1}}}}}\n"


def study(command):
    return f"{PARAMETERS}command: {json.dumps(command)}"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("python t.py", ["python", "t.py", "${args}"]),
        ("t ${trial_dir}", ["t", "${trial_dir}", "${args}"]),
        ("t ${args_no_hyphens} -v", ["t", "${args_no_hyphens}", "-v"]),
        ("t --json=${args_json}", ["t", "--json=${args_json}"]),
        ("t -l${lr} ${opt}", ["t", "-l${lr}", "${opt}"]),
        ("t ${lr} ${opt.b.c}", ["t", "${lr}", "${opt.b.c}"]),
        ("t $${lr} ${envvar:X}", ["t", "$${lr}", "${envvar:X}", "${args}"]),
        ("""t 'a | b' "it's" a\\ b \\; ''""", ["t", "a | b", "it's", "a b", ";", "", "${args}"]),
        ('t "a\\$b\\\nc" a#b', ["t", "a$bc", "a#b", "${args}"]),
        ("~/t '~/a' b~/c", ["/home/u/t", "~/a", "b~/c", "${args}"]),
        ("env A=1 t", ["env", "A=1", "t", "${args}"]),
        ("""bash -c 't "$@" | tee' bash""", ["bash", "-c", 't "$@" | tee', "bash", "${args}"]),
        (["t", "a b", 3, "${args}"], ["t", "a b", "3", "${args}"]),
    ],
)
def test_a_command_becomes_words(read, monkeypatch, command, words):
    monkeypatch.setenv("HOME", "/home/u")
    loaded = read(study(command))
    assert (loaded.spec.command, loaded.notes) == (words, [])


@pytest.mark.parametrize("style", ["|", ">", ">-", ""])
@pytest.mark.parametrize("ending", ["", " \\", " \\ ", "\\"])
def test_a_command_may_span_lines(read, style, ending):
    loaded = read(f"command: {style}\n  t{ending}\n    --a 1{ending}\n    --b\n")
    assert (loaded.spec.command, loaded.notes) == (["t", "--a", "1", "--b", "${args}"], [])


def test_comment_lines_in_a_command_are_dropped(read):
    assert read("command: |\n  t\n  # it's off\n  -v").spec.command == ["t", "-v", "${args}"]


def test_words_of_a_list_keep_their_spelling(read):
    assert read("command: [t, 3.10, 010, no]").spec.command == ["t", "3.10", "010", "no"]


@pytest.mark.parametrize("python", ["python", "python3"])
def test_a_program_runs_with_the_python_on_the_path(read, monkeypatch, tmp_path, python):
    (tmp_path / python).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    command = read("program: a ${b}.py").spec.command
    assert command == ["/usr/bin/env", python, "a $${b}.py", "${args}"]


def test_env_is_a_parameter_where_one_has_that_name(read):
    text = "command: ${env} t --env ${env}\nparameters: {env: [a, b]}"
    assert read(text).spec.command == ["/usr/bin/env", "t", "--env", "${env}"]


@pytest.mark.parametrize(
    ("command", "note"),
    [
        (["t"], "trials get lr, opt.b only through wandb.config, hpd.params()"),
        ("t ${lr}", "trials get opt.b only through"),
        ("t $HOME", "write ${envvar:HOME}"),
        ("bash -c 't | tee'", "the shell's script, which does not use them"),
        ("prepare\ntrain", "all these lines form one command"),
        (["a", "&&", "b", "${args}"], "`&&` is passed as an argument"),
    ],
)
def test_a_doubtful_command_gets_a_note(read, command, note):
    (found,) = read(study(command)).notes
    assert note in found


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("a | b", "`|` needs a shell"),
        ("a&&b", "bash -c"),
        ("a; b", "`;` needs a shell"),
        ("a 2>log", "`>` needs a shell"),
        ("a $(b)", "`$(` needs a shell"),
        ("a # b", "`#` needs a shell"),
        ("cd a", "`cd` needs a shell"),
        ("A=1 t", "env A=1"),
        ("t 'a", "quote is never closed"),
        (" ", "names no program"),
        ([], "names no program"),
        (["t", {"a": 1}], "command[1]: found a mapping"),
        ("t ${arg}", "Did you mean ${args}?"),
        ("t ${LR}", "Did you mean ${lr}?"),
        ("t ${HOME}", "Write ${envvar:HOME} for an environment variable, or $${ for a literal"),
        ("t ${envvar:}", "neither a macro nor a parameter"),
        ("t ${lr", "is not closed"),
        ("t -x${args}", "a word of its own"),
        ("python ${program}", "${program} has no value"),
        pytest.param("t " * 60_000, "longer than 100,000 bytes", id="long"),
    ],
)
def test_a_bad_command_is_refused_at_its_line(refused, command, message):
    refusal = refused(study(command))
    assert refusal.startswith("s.yaml:3: command")
    assert message in refusal
