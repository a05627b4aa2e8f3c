"""`hpctl completion` prints a shell's completion script."""

from pathlib import Path

import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that makes Tab complete.

    It knows commands, options, study names and trial numbers. To switch it on, put your shell's
    line in the file beside it.

    \b
    Examples:
      eval "$(hpctl completion bash)"    # ~/.bashrc
      eval "$(hpctl completion zsh)"     # ~/.zshrc
      hpctl completion fish | source     # ~/.config/fish/config.fish
    """
    click.echo((Path(__file__).parents[1] / "completion" / f"hpctl.{shell}").read_text(), nl=False)
