"""The live view. Panes draw lines from a `Board`, for the screen or for a snapshot."""
