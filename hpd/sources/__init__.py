"""Sources decide where a study's trials come from."""
