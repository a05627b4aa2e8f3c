"""The Python client. Its public names are those of `hpctl.__all__`."""
