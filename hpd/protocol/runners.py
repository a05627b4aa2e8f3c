"""Recognises `uv run` and its kin, which run a command in a project's environment."""

from collections.abc import Sequence

from msgspec import Struct

_CONDA = "-n --name -p --prefix --cwd -r --root-prefix"
#: For each runner, the options whose value may be a word of its own.
_TAKE_A_VALUE = {
    "uv": """--extra --no-extra --group --no-group --only-group --no-editable-package --env-file -w
        --with --with-editable --with-requirements --package --python-platform --index
        --default-index -i --index-url --extra-index-url -f --find-links --index-strategy
        --keyring-provider -P --upgrade-package --upgrade-group --resolution --prerelease
        --prerelease-package --fork-strategy --exclude-newer --exclude-newer-package
        --no-sources-package --reinstall-package --link-mode -C --config-setting
        --config-settings-package --no-build-isolation-package --no-build-package
        --no-binary-package --cache-dir --refresh-package -p --python --python-preference --color
        --tls-ca-store --allow-insecure-host --directory --project --config-file
        --preview-features""",
    "poetry": "-C --directory -P --project",
    "pdm": "-p --project --venv -c --config",
    "pixi": "-e --environment --manifest-path --color",
    **dict.fromkeys(("conda", "mamba", "micromamba"), _CONDA),
}
_MODULE, _SCRIPT = ("-m", "--module"), ("-s", "--script")


class Runner(Struct, frozen=True):
    name: str
    words: tuple[str, ...]  # such as `uv run --extra gpu`, without any `-m`
    command: list[str]  # that it runs, with the `python` that uv may let go unsaid
    is_given_script: bool = False  # uv chooses the environment by the script's place and metadata
    directory: str = ""  # that it changes to
    env_files: tuple[str, ...] = ()


def parse_runner(argv: Sequence[str]) -> Runner | None:
    name = argv[0].rpartition("/")[2] if argv else ""
    if name not in _TAKE_A_VALUE:
        return None
    words, rest, options = [argv[0]], list(argv[1:]), list[tuple[str, str]]()
    while rest and (rest[0].startswith("-") or (rest[0] == "run" and ("run", "") not in options)):
        word = rest.pop(0)
        option, _, value = word.partition("=")
        following = [rest.pop(0)] if rest and word in _TAKE_A_VALUE[name].split() else []
        options.append((option, "".join(following) or value))
        words += [] if word in _MODULE else [word, *following]
    given = dict(options)
    if "run" not in given or not rest:
        return None
    is_module = name == "uv" and bool(given.keys() & _MODULE)
    is_script = rest[0].endswith((".py", ".pyc")) or bool(given.keys() & _SCRIPT)
    is_script &= name == "uv" and not is_module and "://" not in rest[0]
    return Runner(
        name,
        tuple(words),
        ["python", "-m", *rest] if is_module else ["python"] * is_script + rest,
        is_script,
        given.get("--directory") or given.get("--cwd", ""),
        tuple(value for option, value in options if option == "--env-file"),
    )
