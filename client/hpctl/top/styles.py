"""The colours of the live view, and the symbol of each state."""

from rich.style import Style


def _colour(number: int) -> Style:
    return Style(color=f"color({number})")


# The terminal keeps its own background, so these are mid tones, which read on white and on black.
PLAIN, BOLD, REVERSE = Style(), Style(bold=True), Style(reverse=True)
FAINT, ACCENT, GOOD, WARN, BAD = map(_colour, (244, 32, 35, 172, 167))
HEADING = ACCENT + BOLD
SELECTED = Style(color="color(231)", bgcolor="color(25)")
_TRIAL_STYLES = [_colour(x) for x in (32, 133, 36, 166, 98, 64, 168, 31, 136)]
STATES = {
    "running": ("●", ACCENT),
    "waiting": ("○", WARN),
    "pausing": ("‖", WARN),
    "paused": ("‖", WARN),
    "completed": ("✓", GOOD),
    "pruned": ("↓", FAINT),
    "failed": ("✗", BAD),
    "cancelled": ("-", FAINT),
}


def trial_style(study: int, trial: int) -> Style:
    """A trial's colour, on the cards and in the table."""
    return _TRIAL_STYLES[(study * 4 + trial) % len(_TRIAL_STYLES)]


def state_style(state: str) -> Style:
    return STATES[state][1]
