"""Reads and updates config.toml, which holds the options of `hpd start`."""

import os
import re
from typing import Any

from hpd.agent.gpus.simulated import simulated_cards
from hpd.protocol.daemon_options import Options
from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from hpd.protocol.units import parse_duration, parse_size
from hpd.trial import fsync
from hpd.trial.fsync import replace_file

_MAX_LENGTH = 2**16
_HEADING = "# Options of `hpd start`. A change takes effect at the next start.\n"
_NAMES = Options.__struct_fields__
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def load(home: Home) -> Options:
    if not (text := _read(home)):
        return Options()
    import tomllib  # these two are slow to load, and most homes have no such file
    from difflib import get_close_matches

    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(
            f"{home.config} is not valid TOML: {error}. "
            'Write lines like `cpus = 8` and `gpus = "0,2"`, with text in quotes.'
        ) from None
    found: dict[str, Any] = {}
    for key, value in table.items():
        line = re.search(rf"^\W*{re.escape(key)}\b", text, re.M)
        place = home.config + (f", line {text.count(chr(10), 0, line.end()) + 1}" if line else "")
        name = _normalized(key)
        if name not in _NAMES:
            close = get_close_matches(name, _NAMES, 1)
            hint = f"Did you mean {close[0]}?" if close else f"Use {', '.join(_NAMES)}."
            hint = "Remove that heading." if isinstance(value, dict) else hint
            raise Refusal(f"{place}: there is no option {key!r}. {hint}")
        if name in found:
            raise Refusal(f"{place}: {name} is given twice. Remove one.")
        try:
            found[name] = _parse(name, value)
        except ValueError as error:
            raise Refusal(f"{place}: {name}: {error}") from None
    return Options(**found)


def check(options: Options) -> None:
    for name, value in options.given().items():
        try:
            _parse(name, value)
        except ValueError as error:
            raise Refusal(f"--{name.replace('_', '-')}: {error}") from None


def save(home: Home, options: Options) -> None:
    """Sets those that are given, and keeps the rest of the file, comments and all."""
    import tomlkit

    document = tomlkit.parse(_read(home) or _HEADING)
    spellings = {_normalized(key): key for key in document}
    for name, value in options.given().items():
        document[spellings.get(name, name)] = value
    write_atomically(home.config, document.as_string())


def write_atomically(path: str, text: str) -> None:
    """Follows a link, and makes the folder if it is missing. Raises Refusal."""
    path = os.path.realpath(path)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace_file(path, text.encode())
        fsync.sync_way(os.path.dirname(path))
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror}. Nothing has changed.") from None


def _read(home: Home) -> str:
    try:
        with open(home.config, encoding="utf-8-sig") as file:
            text = file.read(_MAX_LENGTH + 1)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except UnicodeError:
        raise Refusal(f"{home.config} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise Refusal(f"Cannot read {home.config}: {error.strerror}. Fix or remove it.") from None
    if len(text) > _MAX_LENGTH:
        raise Refusal(f"{home.config} is over 64 KiB. It should hold only a few options.")
    return text


def _normalized(key: str) -> str:
    return key.lower().strip("-").replace("-", "_")


def _parse(name: str, value: object) -> str | int | bool:
    """Returns the option's value in the form that `Options` holds. Raises ValueError."""
    text = str(value)
    match name:
        case "gpus":
            parts = value if isinstance(value, list) else [value]
            if any(type(part) not in (int, str) for part in parts):
                raise ValueError('name cards by index or UUID, as in "0,2", or write "none".')
            return ",".join(map(str, parts)) or "none"
        case "cpus":
            if re.fullmatch(r"[1-9][0-9]{0,5}", text.strip()):
                return int(text)
            raise ValueError(f"{value!r} is not a number of cores. Give a whole number from 1 up.")
        case "share_busy_gpus" | "trust_network":
            if text.lower() in _SWITCHES:
                return _SWITCHES[text.lower()]
            raise ValueError(f"{value!r} is neither true nor false.")
        case "simulate_gpus" if text:
            simulated_cards(text)
        case "min_free_disk":
            parse_size(text)
        case "ray" if not re.fullmatch(r"|auto|([\w.-]+|\[[\w:.%]+\]):\d{1,5}", text):
            raise ValueError(
                f"{value!r} is not the address of a Ray head. Give HOST:PORT, as "
                "`ray start --head` prints it, or `auto` for the cluster that this machine has "
                "joined."
            )
        case "node_timeout" if parse_duration(text) < 3:
            raise ValueError(f"{value!r} would give up on healthy nodes. Give 3s or more.")
    return text
