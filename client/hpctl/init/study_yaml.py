"""Chooses what a draft searches, and writes it out as commented YAML."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from msgspec import Struct

from hpctl.init.draft_command import Command
from hpctl.init.metric import guess_metrics
from hpctl.init.options import Option, find_options, find_reads
from hpctl.init.ranges import Range, is_training_length, suggest, words_of
from hpctl.init.script import Script, keywords, last_name
from hpd.protocol.errors import Refusal
from hpd.protocol.metric_name_heuristics import goal_of
from hpd.protocol.terminal_text import one_line

_TRIALS = 20
_MAX_SEARCHED = 6  # so few trials could not tell the effects of more apart
_MAX_OFFERED = 12
_USABLE_NAME = re.compile(r"\w[\w./-]{0,99}")
_NOT_TEXT = re.compile(r"(?i)true|false|yes|no|on|off|null|none|nan|inf")


class Draft(Struct):
    text: str
    notes: list[str]


def draft(path: str, given: list[str]) -> Draft:
    """`given` are arguments for every trial."""
    script = Script(path)
    runs_optuna = script.imports("optuna") and script.calls("optimize")
    if runs_optuna or script.calls("hyperparameter_search"):
        raise Refusal(
            f"{path} runs its own search, so it needs no study file:\n"
            f"  hpctl submit --wait -- {shlex.join(['python', path, *given])}"
        )
    declared = find_options(script)
    command = Command(script, declared, given)
    taken = {words_of(option.name) for option in declared}
    reads = [x for x in find_reads(script) if words_of(x.name) not in taken]
    if declared:  # what has no default of its own is then an option under another name
        reads = [x for x in reads if x.is_required or x.default is not None]
    options = command.free + reads
    usable = [x for x in options if _USABLE_NAME.fullmatch(x.name)]
    ranges = {x.name: found for x in usable if (found := suggest(x))}
    searched = _choose([x for x in options if x.name in ranges], ranges)
    command.check(searched)
    metrics = guess_metrics(script)

    unknown = [x for x in options if x.is_in_dict and x.is_required and x not in searched]
    if takes_any := command.takes_any_option(searched) and not unknown:
        line = _scalar(" ".join(map(_word, command.words([]))))
    else:
        line = _flow(command.words(searched))  # a list gets only what it places
    lines = [f"name: {_scalar(one_line(Path(path).stem)[:200])}", f"command: {line}"]
    lines += [*_metric(metrics), "parameters:"]
    lines += [f"  {_entry(x, ranges[x.name].value)}" for x in searched]
    for option in unknown:
        placeholder = 3 if is_training_length(option) else 1
        lines.append(f"  {_scalar(option.name)}: {placeholder}  # a guess: set this")
    offered = [x for x in options if x.name in ranges and x not in searched + unknown]
    # Offer only those that would reach the script with the command left as it is.
    if takes_any:
        offered = [x for x in offered if not x.is_in_dict and command.takes_any_option([x])]
    else:
        offered = [x for x in offered if x.is_in_dict]
    if offered:
        lines.append("  # Uncomment to search these too:")
        lines += [f"  # {_entry(x, ranges[x.name].value)}" for x in offered[:_MAX_OFFERED]]
    if not searched:
        lines.append("  # learning_rate: {min: 1e-5, max: 1e-3, log: true}")
    lines.append(f"{'' if searched else '# '}run_cap: {_TRIALS}  # trials")
    if metrics:
        lines.append(
            "# early_terminate: asha  # stops trials that trail, if they report as they go"
        )

    notes = _notes_on_untyped(options)
    if unknown:
        names = ", ".join(option.name for option in unknown)
        notes.append(f"{path} reads {names} and has no default. Set each in the draft.")
    if not searched:
        notes.append(_nothing_to_search(script))
    if metrics and goal_of(metrics[0]) is None:
        notes.append(f"The name {metrics[0]} does not say which way is better. Check its `goal`.")
    if not metrics:
        notes.append(
            f"{path} seems to report no metric. Have it print a line such as `loss=0.31`, "
            "and name that under `metric`."
        )
    return Draft("\n".join(lines) + "\n", notes)


def _choose(options: list[Option], ranges: dict[str, Range]) -> list[Option]:
    usual = [x for x in options if ranges[x.name].is_usual]
    # In a script with none of the usual names, any fraction is likelier than a count.
    fractions = [x for x in options if x.kind == "float" and not is_training_length(x)]
    counts = [x for x in options if x.kind == "int" and not is_training_length(x)]
    ranked = sorted(usual, key=lambda x: not (x.is_required or x.kind == "float"))
    chosen = (ranked or fractions or counts)[:_MAX_SEARCHED]
    return [x for x in options if x in chosen or (x in usual and x.is_required)]


def _metric(names: list[str]) -> list[str]:
    if not names:
        return ["# metric: {name: loss, goal: minimize}  # none was found in the script"]
    name, *others = names
    also = f" The script also reports {', '.join(others)}." if others else ""
    goal = goal_of(name) or ("maximize" if "score" in name.lower() else "minimize")
    return [f"# The metric is a guess.{also}", f"metric: {_flow({'name': name, 'goal': goal})}"]


def _notes_on_untyped(options: list[Option]) -> list[str]:
    as_text = [x for x in options if x.flag and x.kind == "text"]
    return [
        f"{x.flag} is left out, as the script would get its value as text. "
        f"Give it `type={type(x.default).__name__}`."
        for x in as_text
        if type(x.default) in (int, float) and not is_training_length(x)
    ]


def _nothing_to_search(script: Script) -> str:
    name, value = "learning_rate", "1e-3"
    where = "Give it an option such as --learning_rate, or write"
    if calls := script.calls("TrainingArguments", "Seq2SeqTrainingArguments"):
        value = _flow(script.literal(keywords(calls[0]).get(name)) or 5e-5)
        where = f"In the {last_name(calls[0].func)} of line {calls[0].lineno}, write"
    return (
        f"{script.path} takes nothing that could be searched, so the draft runs it once. {where} "
        f'`{name}=hpd.params().get("{name}", {value})`, with `import hpd`, and draft again.'
    )


def _entry(option: Option, value: object) -> str:
    is_plain = isinstance(option.default, str | int | float)
    default = f"  # default {_flow(option.default)[:60]}" if is_plain else ""
    return f"{_scalar(option.name)}: {_flow(value)}{default}"


def _word(word: str) -> str:
    return word if re.fullmatch(r"\$\{\w+\}(/[\w.-]+)?", word) else shlex.quote(word)


def _scalar(text: str, plain: str = r"[A-Za-z_][\w./= ${}-]*(?<! )") -> str:
    if re.fullmatch(plain, text) and not _NOT_TEXT.fullmatch(text):
        return text
    quoted = json.dumps(text, ensure_ascii=not text.isprintable())
    return f"!!str {quoted}" if text.lower() in ("true", "false") else quoted


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:e}")
    return _scalar(value, r"[A-Za-z_][\w./-]*") if isinstance(value, str) else json.dumps(value)
