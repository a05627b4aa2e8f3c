"""Keeps the trials of a study from sharing files by accident.

A new path belongs to its maker, the first trial to write it. One that was there before the study is
the user's. A trial that replaces or removes any other path gets a private version in its own
folder, and its reads follow. A file that a trial writes once, before training, is a cache, which
the others may borrow. Any other is an output, which they never see.

`wrappers` and all that it imports load before the script, so they import nothing that the script's
own modules could be named after. The other modules serve the shim and the daemon.
"""
