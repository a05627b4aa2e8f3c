"""Finds the config file that a command reads, and makes options of its values."""

import ast
import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from hpctl.init.invocation import Invocation, setting_name
from hpctl.init.options import COMPUTED, Option, lightning_cli_call, option_for_setting
from hpctl.init.ranges import has_word, suggest, words_of
from hpctl.init.script import Script
from hpctl.studyfile.near_misses import near_miss
from hpd.protocol.config_file import SUFFIXES, ConfigFile, dotted
from hpd.protocol.config_file.yaml_text import KeyPath
from hpd.protocol.errors import Refusal

_CONFIG = r"configs?|cfg|conf|c|recipe|params|hparams|hyp|hyperparameters|settings|opt|yaml"
_OF_ANOTHER_TOOL = r"deepspeed|ds|accelerate|fsdp|tokenizer|log|logging|out|output|save"
_FILE_PARSERS = ("TrlParser", "parse_yaml_file", "parse_json_file", "parse_dict", "default_map")
_BASE = re.compile(r"(?i)_*(base(_config|_cfg)?|inherit|inherit_from|extend|include|parent)s?_*")


class _WithBases(ConfigFile):
    """Has the keys of the files that it extends too, where a trial's copy could be given them."""

    def places(self) -> dict[KeyPath, Any]:
        return self._merged

    @cached_property
    def _merged(self) -> dict[KeyPath, Any]:
        merged = super().places()
        own = [keys for keys, value in merged.items() if not isinstance(value, dict)]
        for base in _bases(ConfigFile(self.name, self.content), set()):
            for keys, value in base.places().items():
                has_parent = not keys[1:] or isinstance(merged.get(keys[:-1]), dict)
                if has_parent and (isinstance(value, dict) or not near_miss(keys, own)):
                    merged.setdefault(keys, value)
        return merged


def _bases(file: ConfigFile, seen: set[str]) -> Iterator[ConfigFile]:
    """Each comes before those that it overrules."""
    named = [x for keys, x in file.places().items() if _BASE.fullmatch(str(keys[0]))]
    for name in (x for x in reversed(named) if isinstance(x, str) and "\0" not in x):
        beside = os.path.join(os.path.dirname(file.name), name)
        path = os.path.realpath(beside if os.path.exists(beside) else name)
        if path not in seen:
            seen.add(path)
            with suppress(Refusal):
                yield (base := ConfigFile.read(path))
                yield from _bases(base, seen)


def with_default_config(invocation: Invocation, declared: list[Option]) -> Invocation:
    """Spells out `--config FILE`, where the script has a file as that option's default."""
    flags = {word.partition("=")[0] for word in invocation.given}
    for option in declared:
        flag, path = option.flag, str(option.default)
        is_file = path.lower().endswith(SUFFIXES) and os.path.isfile(path)
        if flag and is_file and _is_for_config(flag) and flags.isdisjoint(option.spellings):
            given = invocation.given
            words = [*given, flag, path] if option.subcommand else [flag, path, *given]
            return replace(invocation, given=words)
    return invocation


def given_files(invocation: Invocation) -> Iterator[ConfigFile]:
    for before, word in zip(["", *invocation.given], invocation.given, strict=False):
        flag, _, path = word.rpartition("=")
        flag = flag or (before if before.startswith("-") and "=" not in before else "")
        if not path.lower().endswith(SUFFIXES):
            continue
        if _is_for_config(flag) if flag else not invocation.source:
            yield _WithBases.read(_located(path))
        elif not flag:  # it may be data, or a result to write
            yield from _worth_searching(path)


def files_named_in(script: Script) -> Iterator[ConfigFile]:
    """Those that it opens by a fixed name, such as `params.yaml`."""
    names = [x.value for x in script.all(ast.Constant) if isinstance(x.value, str)]
    for name in dict.fromkeys(names):
        if re.fullmatch(r"[\w./-]+", name) and name.endswith(SUFFIXES) and _is_for_config(name):
            yield from _worth_searching(_located(name))


def sets_declared_options(script: Script) -> bool:
    """Whether the script's parser takes each of its options from a config file too."""
    is_unpacked = any(not x.arg for call in script.calls("set_defaults") for x in call.keywords)
    has_library = script.imports("jsonargparse") or script.imports("configargparse")
    has_parser = any(map(script.mentions, _FILE_PARSERS)) or lightning_cli_call(script) is not None
    return is_unpacked or has_library or has_parser


def options_in(file: ConfigFile) -> list[Option]:
    return [x for name, value in file.leaves().items() if (x := option_for_setting(name, value))]


def count_usual(options: list[Option]) -> int:
    return sum(found.is_usual for found in map(suggest, options) if found)


def by_key(file: ConfigFile, declared: list[Option], is_set_by_file: bool) -> dict[str, Option]:
    """The options that stand for keys. A script's own code may put `--lr` in `optim.lr`."""
    names = {words_of(name): name for name in file.values()}
    found = {names[words_of(x.name)]: x for x in declared if words_of(x.name) in names}
    leaves = [keys for keys, x in file.places().items() if not isinstance(x, dict)]
    usual = {x.name for x in options_in(file) if count_usual([x])}
    leaves.sort(key=lambda keys: dotted(keys) not in usual)  # train.batch_size, not test's
    for option in [] if is_set_by_file else declared:
        if option not in found.values() and (keys := near_miss((option.name,), leaves)):
            found.setdefault(dotted(keys), option)
    return found


def merge(
    file: ConfigFile, script: Script, declared: list[Option], is_set_by_file: bool
) -> list[Option]:
    """The file's options, and the script's others. Those that keep a flag need it placed."""
    twins, file_wins = by_key(file, declared, is_set_by_file), _overwrites_arguments(script)
    options = []
    for name, value in file.leaves().items():
        twin, option = twins.get(name), option_for_setting(name, value)
        if twin and not is_set_by_file and (twin.default is not None or twin.is_required):
            # Its default may overrule the copy, so a trial's value goes to both.
            holds = value if file_wins or twin.default in (None, COMPUTED) else twin.default
            if twin.kind != "text" or twin.choices or not file_wins:
                options.append(replace(twin, name=name, default=holds))
                continue
        if twin and (option or twin.choices):
            kind = option.kind if option and twin.kind == "text" else twin.kind
            option = Option(name, None, kind, value, twin.choices, is_in_dict=True)
            option.is_usual = False if value is None else None
        options += [option] if option else []
    options = _with_aliases_kept(file, options)
    for option in declared:
        if option in twins.values() or not _has_room(file, option.name):
            continue
        if is_set_by_file:
            options.append(replace(option, name=setting_name(option.name), flag=None))
        else:  # with no default, it may override a key of another name
            is_unset = option.default is None and not option.is_required
            options.append(replace(option, is_usual=False) if is_unset else option)
    return options


def _overwrites_arguments(script: Script) -> bool:
    """Whether it merges something over its parsed arguments, as in `vars(args).update(config)`."""
    parsed = [
        re.escape(x) for x, y in script.assignments() if x and ast.unparse(y).endswith("args()")
    ]
    names = "|".join([*parsed, r"(\w+_)?args"])
    arguments = re.compile(rf"(vars\()?({names})(\)|\.__dict__)?")
    for node in script.all(ast.expr):
        match node:
            case (
                ast.Call(ast.Name("setattr"), [under, *_])
                | ast.Call(ast.Attribute(under, "update"))
                | ast.BinOp(under, ast.BitOr())
                | ast.Dict([None, None, *_], [under, *_])
            ) if any(
                arguments.fullmatch(ast.unparse(x)) for x in (under, script.resolve(under)) if x
            ):
                return True
    return False


def classes_in(settings: dict[str, Any]) -> list[str]:
    """The classes that a config has Hydra or LightningCLI make."""
    keys = ("_target_", "class_path")
    return [x for name, x in settings.items() if name.endswith(keys) and isinstance(x, str)]


def _with_aliases_kept(file: ConfigFile, options: list[Option]) -> list[Option]:
    """What a YAML alias repeats is one value. The alias follows by itself, or needs a formula."""
    by_name = {x.name: x for x in options}
    for anchor in options if re.search(rb"[\s\[]\*\w", file.content) else []:
        if anchor.follows or anchor.name not in by_name or not count_usual([anchor]):
            continue
        changed = ConfigFile(file.name, file.with_values({(anchor.name,): "changed"})).leaves()
        by_name = {x: y for x, y in by_name.items() if y is anchor or changed.get(x) != "changed"}
        for name in by_name.keys() & map(dotted, file.left_behind(file.locate((anchor.name,)))):
            by_name[name].follows, by_name[name].is_usual = anchor.name, False
    return list(by_name.values())


def _has_room(file: ConfigFile, name: str) -> bool:
    """Whether a new key has a plain mapping to go into, and looks like none that is there."""
    keys = tuple(name.split("."))
    parent = file.values().get(name.rpartition(".")[0]) if keys[1:] else {}
    is_plain = isinstance(parent, dict) and "class_path" not in parent
    return is_plain and near_miss(keys, file.places()) is None


def _is_for_config(name: str) -> bool:
    return has_word(name, _CONFIG) and not has_word(name, _OF_ANOTHER_TOOL)


def _located(path: str) -> str:
    """A script may look for it in a folder such as `configs`."""
    below = [] if os.path.exists(path) else glob.glob(f"*/{glob.escape(path)}")
    return below[0] if len(below) == 1 else path


def _worth_searching(path: str) -> list[ConfigFile]:
    try:
        file = _WithBases.read(path)
    except Refusal:
        return []
    return [file] if count_usual(options_in(file)) else []
