"""`python -m hpd.daemon` is `hpd`."""

from hpd.daemon.cli import main

main()
