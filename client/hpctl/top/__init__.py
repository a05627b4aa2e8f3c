"""The live view. Its panes draw lines from a `Board`, which `app` shows and `hpctl top` prints."""
