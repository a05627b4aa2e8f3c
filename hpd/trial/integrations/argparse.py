"""Fits parameters to what an argparse parser declares, and sees which of them it takes."""

from __future__ import annotations

import sys
from _thread import _local

from hpd.trial import parameter_receipts
from hpd.trial.integrations import argparse_defaults
from hpd.trial.parameter_receipts import Leftovers, Parameter, module_of, parameters, spelling
from hpd.trial.snapshot import config_copy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, ModuleType
    from typing import Any

_thread = _local()


def watch(argparse: ModuleType) -> None:
    kind = argparse.ArgumentParser
    parse, convert, complete = kind.parse_known_args, kind._get_values, kind._get_option_tuples

    def parse_known_args(self: Any, args: Any = None, namespace: Any = None) -> Any:
        if not parameters():
            return parse(self, args, namespace)
        # Another parser's leftovers are not used by coming here, but only by being taken.
        given = list.copy(args) if isinstance(args, Leftovers) else args
        words = sys.argv[1:] if given is None else list(given)
        outer = getattr(_thread, "parse", None)
        current = _thread.parse = outer or _Parse(self, words, sys._getframe(1))
        declared = self._option_string_actions
        aliases = current.fit(self, words)
        declared.update(aliases)  # the words stay as they are, as a launcher passes them on
        try:
            namespace, rest = parse(self, words, namespace)
        finally:
            _thread.parse = outer
            for option in aliases:
                del declared[option]
        if outer is None and current.judge(namespace, rest):
            rest = Leftovers(rest)
        return namespace, rest

    def _get_values(self: Any, action: Any, words: list[str]) -> Any:
        current = getattr(_thread, "parse", None)
        parameter = current.take(action, words) if current else None
        if parameter is None:
            return convert(self, action, words)
        return _value(parameter, action, lambda some: convert(self, action, some))

    def _get_option_tuples(self: Any, word: str) -> Any:
        """A searched parameter is no abbreviation: `lr` is not `--lr_decay`."""
        option = word.partition("=")[0]
        is_ours = any(x.is_searched and option in x.options for x in parameters())
        return [] if is_ours else complete(self, word)

    kind.parse_known_args = parse_known_args
    kind._get_values, kind._get_option_tuples = _get_values, _get_option_tuples


class _Parse:
    """One call of a parser, with the subparsers that it goes on to."""

    def __init__(self, parser: Any, words: list[str], caller: FrameType) -> None:
        self._is_strict = False
        while caller.f_back and caller.f_locals.get("self") is parser:
            self._is_strict |= _refuses_leftovers(caller)
            caller = caller.f_back
        self._caller = caller
        self._words = list(words)
        self._declared: list[str] = []
        self._actions: list[Any] = []
        self._meant: dict[Any, Parameter] = {}  # by action
        self._taken: dict[Parameter, list[bool]] = {}  # after each value, whether it is in force
        self._spread: set[Parameter] = set()
        self._passes_on = False

    def fit(self, parser: Any, words: list[str]) -> dict[str, Any]:
        """Changes the words where it must, and gives the spellings that the parser lacks."""
        declared, aliases = parser._option_string_actions, {}
        self._declared += [x.option_strings[-1] for x in declared.values()]
        self._declared += [x for x in declared if x.startswith("--")]
        self._actions += parser._actions
        self._passes_on |= any(x.nargs == "..." for x in parser._actions)
        for parameter in parameters():
            found = parameter.find(words)
            option = found[0] if found else [*parameter.options, f"--{parameter.name}"][0]
            action = declared.get(option) or _by_another_spelling(declared, option)
            # What a lenient parser leaves over may be meant for another, so it is not guessed at.
            if action is None or (found and option not in declared and not self._is_strict):
                continue
            self._meant[action] = parameter
            if found and option not in declared:
                aliases[option] = action
                parameter_receipts.tell_adapted()
            if found and action.nargs != 0:
                words[found[1]] = self._words_for(parameter, option, action) or words[found[1]]
        return aliases

    def _words_for(self, parameter: Parameter, option: str, action: Any) -> list[str]:
        if isinstance(parameter.value, list):
            items = [f"{x}" for x in parameter.value]
            is_repeated = type(action).__name__ == "_AppendAction" and action.nargs is None
            is_repeated &= action.type in (None, str, int, float)
            if is_repeated or isinstance(action.nargs, int):
                self._spread.add(parameter)
                parameter_receipts.tell_adapted()
                return [f"{option}={x}" for x in items] if is_repeated else [option, *items]
        # As one word, -1e-05 is no option, and a list doesn't run on into what follows it.
        is_whole = isinstance(parameter.value, list) or action.nargs in (None, "?")
        return [f"{option}={parameter.text}"] if is_whole else []

    def take(self, action: Any, words: list[str]) -> Parameter | None:
        """The parameter whose value the words are, if any."""
        parameter = self._meant.get(action)
        if parameter is None:
            return None
        taken = self._taken.setdefault(parameter, [])
        is_kept = any(taken) and type(action).__name__ != "_StoreAction"
        taken.append(is_kept or parameter.text in words or (not words and parameter.value is True))
        return parameter if words == [parameter.text] else None

    def judge(self, namespace: Any, rest: list[str]) -> bool:
        """Says whether the script gets a searched parameter among the leftovers."""
        caller, is_strict = self._caller, self._is_strict
        in_force = [x for x, taken in self._taken.items() if taken[-1]]
        parameter_receipts.arrive([*self._spread, *in_force])
        left = [x for x in parameter_receipts.awaited() if x.find(rest)]
        for parameter in left:
            parameter_receipts.dropped(parameter, self._declared, caller, is_strict)
        for action, parameter in self._meant.items():
            is_overruled = any(self._taken.get(parameter, ()))
            is_left_out = parameter.is_placed and parameter not in self._taken
            is_off = action.const is False or not getattr(namespace, action.dest, None)
            if parameter.value is False and is_left_out and is_off:  # as a flag says false
                parameter_receipts.arrive([parameter])
            if is_overruled or not (parameter.find(self._words) or self._passes_on):
                option = action.option_strings[-1]
                parameter_receipts.not_given(parameter, option, caller, is_overruled)
        if config_copy.copy:
            argparse_defaults.compare(self._actions, namespace, caller.f_globals)
        return bool(left) and not is_strict


def _by_another_spelling(declared: dict[str, Any], option: str) -> Any:
    name = spelling(option)
    alike = [action for other, action in declared.items() if other[2:] and spelling(other) == name]
    stored = [action for action in declared.values() if action.dest == name and action.nargs != 0]
    return next(iter(alike or stored), None)


def _refuses_leftovers(frame: FrameType) -> bool:
    if frame.f_code.co_name == "parse_args_into_dataclasses":
        return not frame.f_locals.get("return_remaining_strings")
    return frame.f_code.co_name == "parse_args" and module_of(frame) == "argparse"


def _value(parameter: Parameter, action: Any, convert: Any) -> Any:
    """What the study file says, where its text would be taken for something else."""
    value = parameter.value
    if isinstance(value, list) and action.nargs in ("+", "*"):
        value = convert([f"{x}" for x in value])
    elif value is None and parameter.text not in (action.choices or ()):
        # A script's own converter may have a meaning for the word.
        if action.type is not None and not isinstance(action.type, type):
            try:
                if not isinstance(own := convert([parameter.text]), (str, list)):
                    return own
            except Exception:
                pass
    elif not (value is False and action.type is bool):
        return convert([parameter.text])
    parameter_receipts.tell_adapted()
    return value
