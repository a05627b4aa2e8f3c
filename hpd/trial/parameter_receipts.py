"""Tells the shim which searched parameters have arrived in this process, and which are in doubt.

A doubt is not final, as another parser or process may still take the parameter. So it says until
when that could happen, and the shim stops the study if no receipt has come by then.
"""

from __future__ import annotations

import functools
import os
import sys

from hpd.trial.files.unwrapped import tell_shim

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from types import FrameType
    from typing import Any

ADAPTED = "adapted"
_arrived: set[str] = set()


class Parameter:
    def __init__(
        self, name: str, value: Any, options: list[str], is_searched: bool, is_needed: bool = False
    ) -> None:
        """`options` are those that the command puts it behind. An empty one is any other place."""
        self.name, self.value, self.text, self.is_searched = name, value, f"{value}", is_searched
        self.options = [option for option in options if option]
        self.is_needed = is_needed  # by another's `when` or formula
        self.is_placed, self.is_hidden = bool(options), "" in options

    def find(self, words: Sequence[str]) -> tuple[str, slice] | None:
        """The option under which it is among the words, and the one or two words that it takes."""
        for option in self.options:
            for at, word in enumerate(words):
                if word == option and list(words[at + 1 : at + 2]) == [self.text]:
                    return option, slice(at, at + 2)
                if word == f"{option}={self.text}" or (word == option and self.value is True):
                    return option, slice(at, at + 1)
        return None


def parameters() -> list[Parameter]:
    routes = os.environ.get("HPD_ROUTES")
    return _read(routes, os.environ.get("HPD_PARAMS", "{}")) if routes else []


@functools.lru_cache(maxsize=1)
def _read(routes: str, params: str) -> list[Parameter]:
    import json

    values, places = json.loads(params), json.loads(routes)
    return [Parameter(name, values[name], *places[name]) for name in places if name in values]


def spelling(option: str) -> str:
    """The same for all ways of writing one name."""
    return option.lstrip("-").replace("-", "_").replace(".", "_")


def value_given(name: str, words: Sequence[str]) -> str | None:
    """What follows `--name` or `name=` among a command's words, or the bare name as yacs takes it.
    That may also be a subcommand or an option's value, so it counts only if it looks like a key."""
    for at, (word, following) in enumerate(zip(words, [*words[1:], ""])):
        option, equals, value = word.partition("=")
        if spelling(option.lstrip("+")) != spelling(name):
            continue
        is_key = "." in word or "--opts" in words[:at] or following[:1].isdigit()
        is_value = following and following[:2] != "--" and not os.path.isfile(following)
        if equals or option[:2] == "--" or (is_key and is_value):
            return value if equals else following
    return None


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def awaited() -> list[Parameter]:
    return [x for x in parameters() if x.is_searched and x.name not in _arrived]


def arrive(some: Iterable[Parameter]) -> None:
    if names := [x.name for x in some if x.is_searched and x.name not in _arrived]:
        _arrived.update(names)
        tell_shim(lambda wire: wire.Arrived(names), waits=True)


def tell_adapted() -> None:
    """The command alone would not have brought a value across, so a rerun needs the hooks too."""
    text = "hpd fits parameters to what the script expects: a spelling, a group, null or a list."
    text += " The rerun line of `hpctl best` does so too."
    tell_shim(lambda wire: wire.Note(ADAPTED, text))


def dropped(
    parameter: Parameter, declared: Iterable[str], caller: FrameType, is_strict: bool
) -> None:
    """A parser has left it over. A strict one is about to refuse it."""
    from difflib import get_close_matches

    option, names = parameter.options[0], sorted({x for x in declared if x != "--help"})
    longer = [x for x in names if x.startswith(option)]
    text = f"the script's parser has no option {option}"
    if close := longer or get_close_matches(option, names, 1, 0.7):
        text += f" (the nearest is {close[0]})"
    text += ". Name the parameter as the script does, or add the option"
    if names:
        text += f". It has {', '.join(names[:12])}{', ...' * (len(names) > 12)}"
    if option in names:
        text = f"{option} belongs before the subcommand. Move ${{args}} there in `command`"
    if is_strict:
        _tell_doubt(parameter, text, "refusal")
    else:
        doubt(parameter, text, caller, is_left_over=True)


def not_given(parameter: Parameter, option: str, caller: FrameType, is_overruled: bool) -> None:
    """A parser declares its option, and has not ended up with its value."""
    if is_overruled:
        text = f"a later {option} on the command line overrules it. Remove that one"
    elif not parameter.is_placed:
        text = f"the script's {option} was never given it. Add ${{args}} to `command`"
    elif parameter.value is False:
        text = f"the script's {option} is true when it is left out. Pass ${{args}} in `command`"
    else:
        text = (
            f"the script's {option} was never given it. A wrapper must pass its arguments on, as "
            'in `python train.py "$@"`, and a parser must not be given a list of its own'
        )
    doubt(parameter, text, caller)


def check_unplaced() -> None:
    """At exit, doubts each parameter that the command does not carry and the script never read."""
    text = "the command does not pass it, and the script never reads it. Add ${args} to `command`"
    for parameter in awaited():
        if not parameter.is_placed and "wandb.sdk" not in sys.modules:  # which has its own check
            doubt(parameter, text)


def check_overruled(words: list[str], wrappers: str) -> None:
    """This process reads the config file, and parsers let its arguments overrule that. A value that
    is spelt out in the text of the wrappers can't have come from the parameter."""
    import re

    for parameter in awaited():
        value = value_given(parameter.name, words)
        is_fixed = value and re.search(rf"(?<![\w.$]){re.escape(value)}(?![\w.])", wrappers)
        if value and is_fixed and not is_same(value, parameter.value):
            text = f"a wrapper passes it as {value}, which overrules the config file. Remove that"
            _tell_doubt(parameter, text, "end")
        else:
            arrive([parameter])


def is_same(word: str, value: Any) -> bool:
    try:
        return bool(float(word) == value) or word == value
    except ValueError:
        return word.lower() == f"{value}".lower() or isinstance(value, (list, dict))


def doubt(parameter: Parameter, text: str, caller: FrameType | None = None, **signs: bool) -> None:
    """Tells the shim, unless the parameter could still arrive unseen. See `_deadline`."""
    if parameter.is_hidden or parameter not in awaited() or "HPD_CHANNEL" not in os.environ:
        return
    if parameter.is_needed and caller is None:
        return  # it has its effect through the others, though the script never reads it
    try:
        until = _deadline(parameter, caller, **signs)
    except Exception:  # code that can't be read may do anything
        until = None
    if until:
        _tell_doubt(parameter, text, until)


def _deadline(
    parameter: Parameter,
    caller: FrameType | None,
    is_left_over: bool = False,
    reads_config: bool = False,
) -> str | None:
    """Until when it could still arrive, or None if hpd might not see that. `caller` called the
    parser, if a parser is the cause for doubt."""
    from hpd.trial import parameter_code_scan

    if caller and not parameter_code_scan.is_own(caller.f_globals):
        return None  # a library minds its own options, and says nothing of the script's
    code, is_command = parameter_code_scan.read(), _is_the_command()
    if code.reads_all_parameters or (parameter.is_placed and code.reads_arguments_itself):
        return None
    if caller is None and not reads_config:
        # A library may have read the command line or the variables, and so may another program.
        is_in_sight = code.is_self_contained or code.reads_arguments_itself
        if not (is_in_sight and is_command) or code.starts_processes:
            return None
    if not is_command and _parent_may_take(parameter):
        return None
    is_undeclared = is_left_over or (caller is None and parameter.is_placed)
    may_be_declared = is_undeclared and code.may_declare(spelling(parameter.name), parameter.name)
    if may_be_declared or code.may_look_up(parameter.name, reads_config):
        # It may be for some configurations only, as momentum is for one optimizer.
        is_alone = sum(x.is_searched for x in parameters()) == 1
        return "end" if is_alone else None
    is_kept = caller and is_left_over and not parameter_code_scan.discards_leftovers(caller)
    if is_kept or code.starts_processes or not is_command:
        return "end"
    is_only_reader = code.parses == 1 and code.is_self_contained and not code.has_config
    is_last_chance = caller is not None and is_only_reader
    return "now" if is_last_chance and (is_left_over or not parameter.is_placed) else "training"


def _is_the_command() -> bool:
    """Whether the shim, which leads the session, started this process or its launcher."""
    from hpd.trial.prctl import stat_fields

    is_launched = "LOCAL_RANK" in os.environ and os.getsid(0) == os.getpid()
    pid = os.getppid() if is_launched else os.getpid()
    return int(stat_fields(pid)[4]) == os.getsid(pid)


def _parent_may_take(parameter: Parameter) -> bool:
    """Whether a wrapper could use it itself, or hand it to a program that hpd does not see."""
    import re

    from hpd.trial.shell_syntax import is_shell

    with open(f"/proc/{os.getppid()}/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).split("\0")
    text = " ".join(words)
    if script := next(filter(os.path.isfile, words[1:]), None):
        with open(script, errors="replace") as source:
            text = source.read(2**20)
    if "HPD_PARAMS" in text:
        return True
    is_handed_on = parameter.find(sys.argv) is not None
    if not is_shell(words[0]):
        return parameter.is_placed and not is_handed_on
    uses = len(re.findall(r"\$\{?[@*1-9]|getopts", text))
    return parameter.is_placed and uses > (1 if is_handed_on else 0)


def _tell_doubt(parameter: Parameter, text: str, until: str) -> None:
    text = f"the parameter {parameter.name} has no effect: {text}"
    tell_shim(lambda wire: wire.Doubt(parameter.name, text, until), waits=True)


class Leftovers(list):  # type: ignore[type-arg]
    """The words that a parser did not know. Taking one out is a receipt for all of them, while
    counting or printing them is not."""

    def _use(self) -> list[str]:
        words = list.copy(self)
        arrive(x for x in parameters() if x.find(words))
        return words

    def __radd__(self, other: Any) -> Any:
        return other + self._use()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self._use(),)

    def __add__(self, other: Any) -> Any:
        return self._use() + other


def _as_a_use(method: Any) -> Any:
    def use(self: Leftovers, *arguments: Any) -> Any:
        self._use()
        return method(self, *arguments)

    return use


for _name in ("__iter__", "__reversed__", "__getitem__", "__contains__", "copy", "pop"):
    setattr(Leftovers, _name, _as_a_use(getattr(list, _name)))
