"""A package, so that its modules can share one daemon and its studies."""
