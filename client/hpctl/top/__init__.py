"""The live view. Its panes draw lines from a `UiState`, for the screen or for a snapshot."""
