"""Chooses what a draft searches, and writes it out as commented YAML."""

import json
import re
import shlex
from fractions import Fraction
from typing import Any

from msgspec import Struct

from hpctl.init.draft_command import Command, placement
from hpctl.init.metric import Metric
from hpctl.init.options import COMPUTED, Option
from hpctl.init.project import Project, read_project
from hpctl.init.ranges import (
    Range,
    has_word,
    is_learning_rate,
    is_training_length,
    lora_role,
    suggest,
)
from hpctl.init.script import keywords, last_name
from hpd.protocol.terminal_text import one_line

_TRIALS = 20
_MAX_SEARCHED = 6  # so few trials could not tell the effects of more apart
#: Past its tenth item, a list in a config is data.
_USABLE_NAME = re.compile(r"(?!.*\.\d\d)\w[\w./@-]{0,99}")
_NOT_TEXT = re.compile(r"(?i)true|false|yes|no|on|off|null|none|nan|inf")
_UNCOMMENT = "Nothing has a usual range, so the draft runs once. Uncomment what you want to search."


class Draft(Struct):
    text: str
    notes: list[str]


def draft(words: list[str]) -> Draft:
    """`words` are a command, or what follows `python` in one."""
    project = read_project(words)
    options, command = project.options, project.command
    usable = [x for x in options if _USABLE_NAME.fullmatch(x.name)]
    ranges = {x.name: found for x in usable if (found := suggest(x))}
    searched = _choose([x for x in options if x.name in ranges], ranges)
    command.check(searched)
    unknown = [x for x in options if x.is_in_dict and x.is_required and x not in searched]
    rest = [x for x in options if x.name in ranges and x not in searched + unknown]

    formulas = _lora_formulas(project, searched, rest)
    formulas |= {x.name: y.name for x in rest for y in searched if x.follows == y.name}
    passed = searched + [x for x in rest if x.name in formulas]
    fits = command.takes_any_option(passed + rest)
    is_appended = fits and not project.config and not unknown
    words = command.words([] if is_appended else passed, project.arguments)
    # A string with no `config` and no macro gets all parameters appended, and a list gets none.
    is_list = not (is_appended or project.config or any(x.flag for x in passed))
    line = _flow(words) if is_list else _scalar(" ".join(map(_word, words)))
    lines = [f"name: {_scalar(one_line(project.name)[:200])}", f"command: {line}"]
    lines += [f"config: {_scalar(project.config)}"] if project.config else []
    lines += [*_metric(project.metrics), "parameters:"]

    # `when` can only name a parameter, so a group that is not searched stays, with one choice.
    groups = [x for x in rest if any(x.name in other.when for other in searched + rest)]
    for option in options:
        if option in searched:
            lines.append(f"  {_entry(option, ranges[option.name].value)}")
        elif option.name in formulas:
            lines.append(f"  {_entry(option, {'formula': formulas[option.name]})}")
        elif option in groups:
            remark = f"or {_flow(option.choices)}"
            lines.append(f"  {_entry(option, [option.default], remark)}")
    for option in unknown:
        placeholder = 3 if is_training_length(option) else 1
        lines.append(f"  {_scalar(option.name)}: {placeholder}  # a guess: set this")
    lines += [f"  {x}: {_flow(value)}  # for the metric" for x, value in project.constants.items()]

    rest = [x for x in rest if x not in groups and x.name not in formulas]
    edits = {x.name: _edit(x, command, is_list) for x in rest if x.flag and not is_appended}
    lines += _offers(rest, ranges, edits)
    if not searched and not rest:
        lines.append("  # learning_rate: {min: 1e-5, max: 1e-3, log: true}")
    cap = f"run_cap: {_TRIALS}  # trials"
    lines.append(cap if searched else f"# {cap}, once something is searched")
    if project.metrics and project.metrics[0].name not in ("result", "train_loss"):
        lines.append(
            "# early_terminate: asha  # stops trials that trail, if they report as they go"
        )

    notes = [*project.notes, *_notes_on_untyped(options)]
    if unknown:
        names = ", ".join(option.name for option in unknown)
        notes.append(f"{project.target} reads {names} and has no default. Set each in the draft.")
    if not searched:
        notes.append(_UNCOMMENT if rest else _nothing_to_search(project))
    return Draft("\n".join(lines) + "\n", [*notes, *_notes_on_metric(project)])


def _choose(options: list[Option], ranges: dict[str, Range]) -> list[Option]:
    def importance(x: Option) -> tuple[bool, bool, bool]:
        is_group = bool(x.is_usual)  # others may exist only with one of its choices
        is_first = x.is_required or is_learning_rate(x.name) or lora_role(x.name) == "rank"
        return (
            not is_group,
            not is_first,
            x.kind != "float" and not has_word(x.name, "depth|leaves"),
        )

    usual = [x for x in options if ranges[x.name].is_usual]
    # In a script with none of the usual names, any fraction is likelier than a count.
    others = [
        x
        for x in options
        if ranges[x.name].is_range and x.is_usual is None and not is_training_length(x)
    ]
    fractions, counts = ([x for x in others if x.kind == kind] for kind in ("float", "int"))
    chosen = (sorted(usual, key=importance) or fractions or counts)[:_MAX_SEARCHED]
    return [x for x in options if x in chosen or (x in usual and (x.is_required or x.is_usual))]


def _lora_formulas(project: Project, searched: list[Option], rest: list[Option]) -> dict[str, str]:
    """LoRA scales its update by alpha / rank, so alpha follows the rank and the scale stays."""
    ranks = [x for x in searched if lora_role(x.name) == "rank"]
    alphas = [x for x in rest if lora_role(x.name) == "alpha"]
    is_stabilized = any(x.endswith("use_rslora") and on for x, on in project.settings.items())
    if len(ranks) != 1 or len(alphas) != 1 or is_stabilized:
        return {}
    (rank,), (alpha,) = ranks, alphas
    if not all(isinstance(x.default, int | float) and x.default >= 1 for x in (rank, alpha)):
        return {}
    times, over = Fraction(int(alpha.default), int(rank.default)).as_integer_ratio()
    return {alpha.name: f"{times} * " * (times > 1) + rank.name + f" // {over}" * (over > 1)}


def _offers(options: list[Option], ranges: dict[str, Range], edits: dict[str, str]) -> list[str]:
    lines = []
    for is_range, heading in (
        (True, "Uncomment to search these too:"),
        (False, "These are at their defaults. To search one, give it a range:"),
    ):
        some = [x for x in options if ranges[x.name].is_range == is_range]
        lines += [heading] if some else []
        lines += [_entry(x, ranges[x.name].value, edit=edits.get(x.name, "")) for x in some]
    return [f"  # {line}" for line in lines]


def _edit(option: Option, command: Command, is_list: bool) -> str:
    """What the command needs, for the option to get its parameter."""
    words, following = placement(option), command.word_after(option)
    text = _flow(words)[1:-1] if is_list else " ".join(words)
    return f"add {text} to the command" + f", before {following}" * bool(following)


def _metric(metrics: list[Metric]) -> list[str]:
    if not metrics:
        return ["# metric: {name: loss, goal: minimize}  # none was found in the script"]
    best, *others = metrics
    remark = "The metric is a guess."
    remark += " `result` is what the Hydra function returns." if best.name == "result" else ""
    remark += f" The script also reports {', '.join(x.name for x in others)}." if others else ""
    goal = best.goal or ("maximize" if "score" in best.name.lower() else "minimize")
    return [f"# {remark}", f"metric: {_flow({'name': best.name, 'goal': goal})}"]


def _notes_on_metric(project: Project) -> list[str]:
    if not project.metrics:
        return [
            f"No metric was found in {project.target}. Name what it logs under `metric`, or have "
            "it print a line such as `loss=0.31`."
        ]
    best = project.metrics[0]
    if best.goal is None:
        return [f"The name {best.name} does not say which way is better. Check its `goal`."]
    if best.name == "train_loss":
        return [
            "No evaluation was found, and train_loss favours the trial that overfits most. Have "
            f"{project.config or project.target} evaluate on held-out data, then draft again."
        ]
    return []


def _notes_on_untyped(options: list[Option]) -> list[str]:
    as_text = [x for x in options if x.flag and x.kind == "text"]
    return [
        f"{x.flag} is left out, as the script would get its value as text. "
        f"Give it `type={type(x.default).__name__}`."
        for x in as_text
        if type(x.default) in (int, float) and not is_training_length(x)
    ]


def _nothing_to_search(project: Project) -> str:
    script, name, value = project.script, "learning_rate", "1e-3"
    where = "Give it an option such as --learning_rate, or write"
    if calls := script.calls("TrainingArguments", "Seq2SeqTrainingArguments"):
        value = _flow(script.literal(keywords(calls[0]).get(name)) or 5e-5)
        where = f"In the {last_name(calls[0].func)} of line {calls[0].lineno}, write"
    return (
        f"{project.target} takes nothing that could be searched, so the draft runs it once. "
        f'{where} `{name}=hpd.params().get("{name}", {value})`, with `import hpd`, and draft again.'
    )


def _entry(option: Option, value: object, remark: str = "", edit: str = "") -> str:
    defaults = [
        x for x in (option.default, *option.other_defaults) if isinstance(x, str | int | float)
    ]
    shown = " or ".join(_flow(x)[:60] for x in dict.fromkeys(defaults))
    if shown and not remark and isinstance(value, dict | list):
        remark = f"default {shown}"
    elif option.default is COMPUTED and value == 1:
        remark = "a guess, as the script computes its default"
    remark = "; ".join(filter(None, (remark, edit)))
    if option.when:
        key = "values" if isinstance(value, list) else "value"
        when = {group: x if x[1:] else x[0] for group, x in option.when.items()}
        value = (value if isinstance(value, dict) else {key: value}) | {"when": when}
    return f"{_scalar(option.name)}: {_flow(value)}" + f"  # {remark}" * bool(remark)


def _word(word: str) -> str:
    is_plain = re.fullmatch(r"([\w.-]+=)?\$\{[\w.-]+\}(/[\w.-]+)?", word)
    return word if is_plain else shlex.quote(word)


def _scalar(text: str, plain: str = r"[A-Za-z_][\w./= ${}-]*(?<! )") -> str:
    if re.fullmatch(plain, text) and not _NOT_TEXT.fullmatch(text):
        return text
    quoted = json.dumps(text, ensure_ascii=not text.isprintable())
    return f"!!str {quoted}" if text.lower() in ("true", "false") else quoted


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:e}")
    return (
        _scalar(value, r"(\d+ \* )?[A-Za-z_][\w./-]*( // \d+)?")
        if isinstance(value, str)
        else json.dumps(value)
    )
