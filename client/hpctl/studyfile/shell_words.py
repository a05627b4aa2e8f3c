"""Splits a command into words as a shell would, and refuses what only a shell could run."""

import os
import re
import shlex

from hpctl.studyfile.node import Node
from hpd.protocol.command import escape

SHELL_REMEDY = """Put it in a script, or run a shell yourself: bash -c '... "$@"' bash"""

_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+"|\\."""
_CONTINUATION = re.compile(
    r"(?P<comment>^[ \t]*+#[^\n]*)"
    r"|(?P<joined>\\[ \t]*+(?:\n|\Z))"
    # YAML folds the line break after a backslash into a space, except under `|`.
    r"|(?P<folded>(?<=\s)\\ |\\ (?=--))"
    rf"|{_QUOTED}|(?P<unclosed>['\"])",
    re.DOTALL | re.MULTILINE,
)
_WORD = re.compile(rf"""(?:[^ \t\n'"\\]|{_QUOTED})++""", re.DOTALL)
_OPERATOR = re.compile(r"[|&;<>]+|`|\$\(|^#")


def split(node: Node, text: str, no_macros_remedy: str | None = None) -> list[str]:
    """`no_macros_remedy` is for a command that takes no macros: its advice on using a shell."""
    tilde = os.path.expanduser("~").rstrip("/") if no_macros_remedy else home()
    text = _join_lines(node, text)
    words: list[str] = []
    end = 0
    for found in _WORD.finditer(text):
        raw = found[0]
        unquoted = re.sub(_QUOTED, "_", raw, flags=re.DOTALL)
        if operator := _OPERATOR.search(unquoted):
            raise node.refusal(
                f"`{operator[0]}` needs a shell, and the command runs without one. "
                "If it is plain text, put it in quotes. "
                f"Otherwise: {no_macros_remedy or SHELL_REMEDY}"
            )
        if not no_macros_remedy and (variable := re.search(r"\$([A-Za-z_]\w*)", unquoted)):
            node.note(
                f"no shell expands {variable[0]}, so it is passed as it is. "
                f"For the variable, write ${{envvar:{variable[1]}}}."
            )
        starts_a_line = bool(words) and "\n" in text[end : found.start()]
        if starts_a_line and not raw.startswith(("-", "$")):
            node.note("all these lines form one command. To run several, put them in a script.")
        end = found.end()
        word = "".join(shlex.split(raw))
        words.append(tilde + word[1:] if raw.startswith("~/") else word)
    return words


def home() -> str:
    return escape(os.path.expanduser("~").rstrip("/"))


def _join_lines(node: Node, text: str) -> str:
    def replace(found: re.Match[str]) -> str:
        match found.lastgroup:
            case "unclosed":
                raise node.refusal(
                    f"a {found[0]} quote is never closed. Close it, or put a backslash before it."
                )
            case "comment" | "joined":
                return ""
            case "folded":
                return " "
        if found[0].startswith('"'):
            # Inside double quotes a shell also drops these backslashes, and shlex does not.
            dropped = {"\\\n": "", "\\$": "$", "\\`": "`"}
            return re.sub(r"(?s)\\.", lambda pair: dropped.get(pair[0], pair[0]), found[0])
        return found[0]

    return _CONTINUATION.sub(replace, text)
