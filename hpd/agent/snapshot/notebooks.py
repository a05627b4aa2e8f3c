"""Translates a notebook's code cells into plain Python, line for line."""

import io
import re
import tokenize
import warnings

import msgspec
from msgspec import Struct

from hpd.protocol.errors import Refusal
from hpd.trial.snapshot import ipython_shell
from hpd.trial.snapshot.reader import STORED_DISPLAY, STORED_SHELL

_MOST_BYTES = 256 * 2**20
# A template can read on past each of these lines. The last keeps Matplotlib from opening windows.
_SET_UP = f"""import os as _os
from {STORED_DISPLAY} import display
from {STORED_SHELL} import get_ipython, shell as _shell
_os.environ["MPLBACKEND"] = "agg"
"""
_MAGIC = re.compile(r"(\s*)(?:([\w.,()\[\]'\" *]+?)\s*=\s*)?(!!?|%(?=\w)|%%)(.*)")
_HELP = re.compile(r"^(\s*)(?:\?\??[\w.*%]+|[\w.*%]+\?\??)\s*$")
_BARE_INSTALL = re.compile(r"^(\s*)(?=(?:pip|conda) install )")
_IPYTHON = re.compile(r"^(\s*from )IPython(?:\.core)?\.display(?= import )")
_GET_IPYTHON = re.compile(r"^(\s*from )IPython(?= import get_ipython\s*$)")
_ONLY_SHOWN = {"html", "HTML", "javascript", "js", "latex", "markdown", "svg", "timeit"}


class _Cell(Struct):
    cell_type: str
    source: str | list[str] = ""
    metadata: dict[str, object] = {}


class _Language(Struct):
    name: str = ""
    language: str = ""


class _Metadata(Struct):
    kernelspec: _Language | None = None
    language_info: _Language | None = None


class _Document(Struct):
    cells: list[_Cell]
    metadata: _Metadata | None = None


class Notebook:
    def __init__(self, path: str, name: str, has_ipython: bool, knows_syntax: bool) -> None:
        """`knows_syntax` is false if trials have a newer Python than this one. Raises Refusal."""
        self._name, self._has_ipython = name, has_ipython
        self._number = 0
        self._installs: list[str] = []
        self._commands: list[str] = []
        self._captures: dict[str, Refusal] = {}  # harmless, until the variable is used
        #: Each cell's code, by what follows the notebook's path in a traceback.
        self.cells = {"[set-up]": _SET_UP}
        for number, cell in enumerate(self._load(path).cells, 1):
            self._number = number
            text = re.sub(r"\r\n?", "\n", "".join(cell.source))
            tags = cell.metadata.get("tags")
            is_skipped = isinstance(tags, list) and "skip-execution" in tags
            if cell.cell_type == "code" and text.strip() and not is_skipped:
                for variable, refusal in self._captures.items():
                    if re.search(rf"\b{variable}\.(stdout|stderr|outputs|show)\b", text):
                        raise refusal
                code = "\n".join(self._cell(text.rstrip().split("\n"))) + "\n"
                if knows_syntax:
                    self._check(code)
                self.cells[f"[cell {self._number}]"] = code
        if len(self.cells) == 1:
            raise Refusal(f"{name} has no code cells. Save the notebook, then submit it again.")

    @property
    def notes(self) -> list[str]:
        texts = {
            "Trials don't install packages, so these lines are skipped": self._installs,
            "Every trial runs these shell commands, perhaps at the same time": self._commands,
        }
        return [
            f"{text}: {self._name}, {'; '.join(places[:5])}{' and more' * (len(places) > 5)}."
            for text, places in texts.items()
            if places
        ]

    def _load(self, path: str) -> _Document:
        try:
            with open(path, "rb") as file:
                data = file.read(_MOST_BYTES + 1).removeprefix(b"\xef\xbb\xbf")
            if len(data) > _MOST_BYTES:
                raise Refusal(f"{self._name} is over 256 MiB. Clear its outputs, and save it.")
            document = msgspec.json.decode(data, type=_Document)
        except OSError as error:
            raise Refusal(f"Cannot read {self._name}: {error.strerror}. Check its path.") from None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise Refusal(
                f"{self._name} is not a notebook of format 4: {error}. "
                "Open it in Jupyter, and save it again."
            ) from None
        metadata = document.metadata or _Metadata()
        kernel, info = metadata.kernelspec or _Language(), metadata.language_info or _Language()
        language = kernel.language or info.name or "python"
        if "python" not in language.lower():
            raise Refusal(
                f"{self._name} is written in {language}, and hpd runs only Python notebooks. "
                "Export it as a script, and submit that."
            )
        return document

    def _cell(self, lines: list[str], at: int = 0) -> list[str]:
        """Translates the lines from `at` on, where a cell magic may stand."""
        while at < len(lines) - 1 and not lines[at].strip():
            at += 1
        if at == len(lines) or not lines[at].lstrip().startswith("%%"):
            return self._lines(lines, at)
        name, _, rest = lines[at].strip()[2:].partition(" ")
        rest, before, body = rest.strip(), lines[:at], lines[at + 1 :]
        if name in _ONLY_SHOWN:
            return before
        if name == "time":
            timed = self._cell([*before, "_shell.start_clock()", *body], at + 1)
            return [*timed, "_shell.stop_clock()"]
        if name == "capture":
            if (variable := rest.rpartition(" ")[2]).isidentifier():
                self._captures[variable] = self._refusal(
                    at + 1, f"hpd cannot capture output into `{variable}`, which a later cell uses"
                )
            return self._cell([*before, "", *body], at + 1)
        text = "\n".join(body) + "\n"
        if name in ("bash", "sh") and not rest:
            commands = []
            for command in re.split(r"(?<!\\)\n", text):  # a backslash continues a line
                commands.append(self._command(command, at + 2, ":"))
                at += 1 + command.count("\n")
            text = "\n".join(commands)
        elif name != "writefile" or not rest or rest.startswith("-"):
            raise self._refusal(at + 1, f"hpd cannot run `{lines[at].strip()}` without IPython")
        return [*before, f"_shell.run_cell_magic({name!r}, {rest!r}, {text!r})"]

    def _lines(self, lines: list[str], at: int) -> list[str]:
        done, rest = lines[:at], lines[at:]
        if rest and not rest[0].lstrip().startswith("#"):  # IPython forgives an indented cell
            margin = rest[0].removesuffix(rest[0].lstrip())
            rest = [line.removeprefix(margin) for line in rest]
        while rest:
            line = rest.pop(0)
            # `name?` and `pip install` are short forms of magics.
            spelt_out = _HELP.sub(r"\1%pinfo", _BARE_INSTALL.sub(r"\1!", line))
            if (magic := _MAGIC.fullmatch(spelt_out)) and _is_between_statements(done):
                indent, target, sign, text = magic.groups("")
                joined = 0
                while text.endswith("\\") and rest:
                    text, joined = f"{text[:-1]} {rest.pop(0).strip()}", joined + 1
                code = self._magic(target and f"{target} = ", sign, text.strip(), len(done) + 1)
                done += [indent + code, *[""] * joined]
            else:
                if not self._has_ipython:
                    line = _IPYTHON.sub(rf"\1{STORED_DISPLAY}", line)
                done.append(_GET_IPYTHON.sub(rf"\1{STORED_SHELL}", line))
        return done

    def _magic(self, target: str, sign: str, text: str, line: int) -> str:
        nothing = f"{target}None" if target else "pass"
        if sign == "%%":
            raise self._refusal(line, f"`%%{text}` is not first in its cell", "Move it to the top")
        if sign != "%":
            if not self._command(text, line, ""):
                return nothing
            return f"{target}_shell.{'getoutput' if target else 'system'}({text!r})"
        name, _, rest = text.partition(" ")
        rest = rest.strip()
        if name in ipython_shell.INSTALLERS:
            self._installs.append(f"cell {self._number}, line {line}")
        if name in ipython_shell.INSTALLERS | ipython_shell.IGNORED or text == "time":
            return nothing
        if name == "time":
            is_magic = rest[0] in "!%"
            timed = self._magic(target, rest[0], rest[1:], line) if is_magic else target + rest
            timed = _without_comment(timed).rstrip("; ")
            return f"_shell.start_clock(); {timed}; _shell.stop_clock()"
        if name in ("env", "set_env") and not target and not re.search(r"[${]", rest):
            variable, value = ipython_shell.split_setting(rest)
            return nothing if value is None else f"_os.environ[{variable!r}] = {value!r}"
        is_script = re.match(r"(-i\s+)?[^-\s]\S*\.py['\"]?(\s|$)", rest)
        is_supported = name in ipython_shell.COMMANDS | ipython_shell.SUPPORTED
        if not is_supported or (name == "run" and not is_script):
            raise self._refusal(line, f"hpd cannot run `%{text}` without IPython")
        return f"{target}_shell.run_line_magic({name!r}, {rest!r})"

    def _command(self, text: str, line: int, instead: str) -> str:
        """Returns `instead` for a command that installs packages, which trials must not do."""
        place = f"cell {self._number}, line {line}"
        if text.lstrip().startswith("#") or not text.strip():
            return text
        if ipython_shell.INSTALLS.search(text):
            self._installs.append(place)
            return instead
        self._commands.append(place)
        return text

    def _check(self, code: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(code, "<cell>", "exec", dont_inherit=True)
        except SyntaxError as error:
            is_async = re.search(r"(await|async \w+)' outside", error.msg)
            remedy = "Put it in a function for `asyncio.run`" if is_async else "Mend the cell"
            raise self._refusal(error.lineno or 1, error.msg, remedy) from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise self._refusal(1, f"it cannot be compiled ({error})", "Mend the cell") from None

    def _refusal(self, line: int, cause: str, remedy: str = "Write it as plain Python") -> Refusal:
        return Refusal(
            f"{self._name}, cell {self._number}, line {line}: {cause}. "
            f"{remedy}, or tag the cell `skip-execution`."
        )


def _tokens(code: str) -> list[tokenize.TokenInfo] | None:
    try:
        return list(tokenize.generate_tokens(io.StringIO(code).readline))
    except (tokenize.TokenError, SyntaxError, ValueError):
        return None


def _is_between_statements(lines: list[str]) -> bool:
    """Inside brackets or a string, a line of plain Python may well begin with `%`."""
    return _tokens("".join(line + "\n" for line in lines)) is not None


def _without_comment(line: str) -> str:
    comments = [token for token in _tokens(line) or [] if token.type == tokenize.COMMENT]
    return line[: comments[0].start[1]] if comments else line
