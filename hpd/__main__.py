"""`python -m hpd` is `hpd`."""

from hpd.admin.cli import main

main()
