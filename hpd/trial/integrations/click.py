"""Fits parameters to what a click or typer command declares, and sees which of them it takes."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from hpd.trial import parameter_receipts
from hpd.trial.parameter_receipts import Leftovers, Parameter, module_of, spelling
from hpd.trial.patching import around, stack


def watch(core: ModuleType) -> None:
    @around(core.Command, "parse_args")
    def parse_args(original: Any, self: Any, ctx: Any, args: list[str]) -> Any:
        if not parameter_receipts.parameters():
            return original(self, ctx, args)
        options = [x for x in self.get_params(ctx) if x.param_type_name == "option"]
        commands = getattr(self, "commands", None)
        end = next((at for at, x in enumerate(args) if x in (commands or ())), len(args))
        words, meant = args[:end], _meant(options)
        given = [x for x in meant if x.find(words)]
        for parameter in given:
            _fit(parameter, meant[parameter], words)
        frames = stack()[1:]
        outside = (x for x in frames if not module_of(x).startswith(("click.", "typer.")))
        caller = next(outside, frames[-1])
        left = [x for x in parameter_receipts.awaited() if x not in meant and x.find(words)]
        names = [name for option in options for name in option.opts]
        is_strict = not ctx.ignore_unknown_options
        for parameter in left if commands is None else ():
            parameter_receipts.dropped(parameter, names, caller, is_strict)

        rest = original(self, ctx, words + args[end:])

        ctx.params.update({meant[x].name: None for x in given if x.value is None})
        is_off = [x for x in meant if x.value is False and not ctx.params.get(meant[x].name)]
        parameter_receipts.arrive(given + [x for x in is_off if x.is_placed])
        for parameter, option in meant.items():
            if not parameter.find(args):
                parameter_receipts.not_given(parameter, option.opts[0], caller, is_overruled=False)
        if left and commands is None:
            ctx.args = Leftovers(ctx.args)
            gathered_by_an_argument = [x for x in left if not x.find(rest)]
            parameter_receipts.arrive(gathered_by_an_argument)
        return rest


def _meant(options: list[Any]) -> dict[Parameter, Any]:
    exact = {name: option for option in options for name in option.opts}
    alike = {option.name: option for option in options if not option.is_flag}
    alike.update({spelling(name): option for name, option in exact.items() if name[2:]})
    found = {}
    for parameter in parameter_receipts.parameters():
        for name in parameter.options or [f"--{parameter.name}"]:
            if option := exact.get(name) or alike.get(spelling(name)):
                found[parameter] = option
    return found


def _fit(parameter: Parameter, option: Any, words: list[str]) -> None:
    found, value = parameter.find(words), parameter.value
    if found is None:
        return
    name = found[0] if found[0] in option.opts else max(option.opts, key=len)
    choices = getattr(getattr(option, "type", None), "choices", ())
    fitted: list[str]
    if value is None and parameter.text not in choices:
        fitted, option.required = [], False  # it is set once the rest has been parsed
    elif option.is_flag and isinstance(value, bool):
        fitted = [name] if value else option.secondary_opts[:1]
    elif isinstance(value, list) and option.multiple:
        fitted = [word for x in value for word in (name, f"{x}")]
    elif isinstance(value, list) and option.nargs > 1:
        fitted = [name, *map(str, value)]
    elif name != found[0]:
        fitted = [name, parameter.text]
    else:
        return
    if fitted != words[found[1]]:
        words[found[1]] = fitted
        parameter_receipts.tell_adapted()
