"""A frozen shell script does what the script itself did, after it has been emptied."""

import os
import subprocess

import pytest

from hpd.agent.snapshot import create, shell_scripts
from hpd.protocol.spec import StudySpec, Submitter

INNER = '#!/usr/bin/env bash\nN=1; echo "in $0 $*"; [ "${BASH_SOURCE[0]}" = "$0" ] && echo main\n:'
SCRIPTS = {
    "arguments and status": 'echo "$0" $# "$@" $LINENO\nread -r x || echo no input\nexit 3',
    "errexit": "set -euo pipefail\ntrap 'echo bye' EXIT\nfalse\necho never",
    "its own folder": 'D="$(cd "$(dirname "$BASH_SOURCE")" && pwd)"\nbash "$D"/sub/in.sh "a b"',
    "sourcing": 'source "${BASH_SOURCE%/*}/sub/in.sh" x\necho $N\ncd sub; . in.sh',
    "prefixes": "A=1 timeout 5 sub/in.sh 2>&1 | cat\n"
    "if ! bash -e -o pipefail sub/in.sh; then :; fi\n"
    "(cd sub && exec bash in.sh \\\n x) & wait",
    "mentions": "echo bash sub/in.sh 'x; sub/in.sh' \"$(echo ')')\" # it's; sub/in.sh\n"
    "cat <<'END'\nsub/in.sh isn't run\nEND\nall=(sub/in.sh); echo $all $((1 << 2)) ${#all}\n"
    "case x in */in.sh) ;; *) sub/in.sh ;; esac\n[[ -z x || sub/in.sh = y ]]; sub/in.sh last",
    "quoted text": "cat <<'END'\n${BASH_SOURCE[0]}\nEND\necho '$BASH_SOURCE'\n"
    "bash -c 'echo \"[${BASH_SOURCE[0]}]\"'; env | grep BASH_",
    "its call stack": 'set -u\nf() { echo "${BASH_SOURCE[@]}" "${FUNCNAME[@]}" $-; caller 0; }\n'
    'f; echo "${BASH_SOURCE[-1]}" ${#BASH_SOURCE[@]} $SHLVL\n(return 2>/dev/null) || no-such-thing',
    "a library's functions": 'source "$PWD/sub/lib.sh"\nlog',
    "tracing": "set -x\nx=$(echo a)",
}
LIBRARY = 'log() { echo "${BASH_SOURCE[@]}" "${FUNCNAME[@]}" $BASH_LINENO; }'


def assert_alike(tmp_path, text, command, is_emptied=True):
    project = tmp_path / "a project"
    (project / "sub").mkdir(parents=True)
    scripts = {project / "run.sh": f"#!/bin/bash\n{text}", project / "sub/in.sh": INNER}
    scripts[project / "sub/lib.sh"] = LIBRARY
    for path, text in scripts.items():
        path.write_text(text)
        path.chmod(0o755)
    place = str(tmp_path / "code")

    def run(argv):
        env = os.environ | {"HPD_CODE": place}
        done = subprocess.run(argv, cwd=project, env=env, input="", text=True, capture_output=True)
        return done.returncode, done.stdout, done.stderr

    expected = run(command)
    submitter = Submitter(str(project), {b"PATH": b"/usr/bin:/bin"}, 0o022)
    words = [word.replace("$", "$$") for word in command]
    create.unpack(create.freeze(StudySpec("x", words), submitter).archive, place)
    for path in scripts if is_emptied else ():
        path.write_text("")
    assert run(shell_scripts.redirect(command, shell_scripts.names_at(place))) == expected


@pytest.mark.parametrize("command", [["./run.sh", "a 'b"], ["bash", "-c", "cd . && ./run.sh"]])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_copy_behaves_as_the_script_did(tmp_path, name, command):
    assert_alike(tmp_path, SCRIPTS[name], command)


@pytest.mark.parametrize("shell", ["bash -ex", "sh -ex", "sh"])
def test_a_shells_options_hold(tmp_path, shell):
    assert_alike(tmp_path, 'echo "$0" "$@"; false; echo on', [*shell.split(), "run.sh", "a b", ""])


def test_a_library_that_the_command_sources_knows_its_path(tmp_path):
    assert_alike(tmp_path, "", ["bash", "-c", '. "$PWD/sub/lib.sh"; log; env | grep BASH_'])


def test_sourcing_an_unedited_file_leaves_no_trace(tmp_path):
    assert_alike(tmp_path, "set -x; . sub/lib.sh; log", ["./run.sh"], is_emptied=False)
