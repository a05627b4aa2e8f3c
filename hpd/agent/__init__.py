"""One machine, as the daemon meets it. A cluster runs the same code on each of its nodes."""
