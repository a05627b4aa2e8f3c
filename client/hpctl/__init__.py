"""The thin client of the hpd daemon."""
