"""Finds the files that a shell script itself reads, where no Python sees it."""

import re
from itertools import pairwise

from hpd.protocol.python_command import is_python
from hpd.trial import shell_syntax

#: What these print is made from the files that they are given, which they leave as they are.
_FILTER = re.compile(
    r"cat|cut|[ef]?grep|[gm]?awk|sed|head|tail|sort|uniq|shuf|paste|join|wc|[jy]q|(z|bz|xz)cat"
)
_PREFIX = re.compile(r"\w+=.*|[!{]|if|then|elif|else|do|while|until|time|exec|export|local", re.S)
_IN_PLACE = re.compile(r"-[a-zA-Z]?i.*|--in-?place.*|-o|--output.*")
_SUBSTITUTION = re.compile(r"[$<]\(((?:[^()]|\([^()]*\))*)\)|`([^`]*)`")
_VARIABLE = re.compile(r"\$(?:\{(\w+)(?::?[-=]([^{}]*))?\}|(\w+))")
_IS_USED = re.compile(r"\s*(\|(?!\||\s*tee\b)|>(?!&))")
_MAKEFILES = ["GNUmakefile", "makefile", "Makefile"]
_MOST_SPELLINGS = 200


def makefiles(words: list[str]) -> list[str]:
    if not words or words[0].rpartition("/")[2] not in ("make", "gmake"):
        return []
    options = dict(pairwise(words))
    names = [options["-f"]] if "-f" in options else _MAKEFILES
    return [f"{options['-C']}/{name}" for name in names] if "-C" in options else names


class ShellReads:
    def __init__(self, text: str, env: dict[str, str], arguments: list[str]) -> None:
        """`arguments` are what `$1` and its kin may stand for."""
        self._env, self._arguments = env, arguments
        self._values: dict[str, list[str]] = {}
        #: Files that it sources or gives to `make`, and others whose content it uses.
        self.code: list[str] = []
        self.read: list[str] = []
        #: Files that it may write.
        self.touched: list[str] = []
        self._take(text, is_captured=False)

    def _take(self, text: str, is_captured: bool) -> None:
        try:
            commands = list(shell_syntax.commands(text))
        except (IndexError, RecursionError):
            return
        for words, redirections in commands:
            for word in (*words, *(x for _, x in redirections)):
                for found in _SUBSTITUTION.finditer(word.text):
                    self._take(found[1] or found[2] or "", is_captured=True)
            for operator, word in redirections:
                (self.read if operator == "<" else self.touched).extend(self._spell(word.text))
            while words and _PREFIX.fullmatch(words[0].text):
                if setting := re.fullmatch(r"(\w+)=(.*)", words[0].text):
                    self._values.setdefault(setting[1], []).extend(self._spell(setting[2]))
                words = words[1:]
            if not words:
                continue
            program, given = words[0].name, [x for y in words[1:] for x in self._spell(y.text)]
            if program in (".", "source") or re.fullmatch(r"(ba|da|z|k)?sh", program):
                self.code += self._spell(words[1].text) if words[1:] else []
            elif program == "for" and words[2:]:
                self._values[words[1].text] = given[2:]
            elif _FILTER.fullmatch(program) and not any(map(_IN_PLACE.fullmatch, given)):
                # Else it only shows the file in the log.
                self.read += given if is_captured or _IS_USED.match(text, words[-1].end) else []
            elif not (program in ("echo", "printf", "[", "[[", "test") or is_python([program])):
                self.code += makefiles([program, *given])
                self.touched += [x.rpartition("=")[2] for x in given]

    def _spell(self, word: str) -> list[str]:
        """All that it may come to, as far as its variables are known."""
        spellings = [""]
        word, at = re.sub("""["']""", "", word), 0
        for found in _VARIABLE.finditer(word):
            name = found[1] or found[3]
            values = self._values.get(name) or ([self._env[name]] if name in self._env else [])
            values = values or [*self._arguments * name.isdigit(), *filter(None, [found[2]])]
            between, at = word[at : found.start()], found.end()
            spellings = [x + between + y for x in spellings for y in values][:_MOST_SPELLINGS]
        return [x + word[at:] for x in spellings]
