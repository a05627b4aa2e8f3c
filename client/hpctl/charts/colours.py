"""The colours of the charts, which are legible on white and on the dark page."""

BLUE, ORANGE, GREY = "#3b82d6", "#f08a12", "#939ba6"
RED, GREEN, PURPLE = "#dc4446", "#1fa37a", "#9a6fd8"
STATE_COLOURS = {
    "completed": BLUE,
    "running": GREEN,
    "waiting": PURPLE,
    "paused": PURPLE,
    "pruned": GREY,
    "cancelled": "#b08968",
    "failed": RED,
}
