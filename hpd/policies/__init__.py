"""Policies decide how long each trial runs. Their interface is `hpd.model.study.Policy`."""
