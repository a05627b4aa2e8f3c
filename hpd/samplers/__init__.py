"""Chooses parameters. Optuna runs in a worker process, off the daemon's event loop."""
