"""The `hpd` command: starts, stops, installs and examines the daemon from outside."""
