"""Keeps the trials of a study from sharing files by accident.

A new path is its first writer's, and one that was there before the study is nobody's. A trial that
replaces or removes a path which is not its own is sent to its own folder, and its reads follow.

These load before the script, so they import nothing that its modules could be named after:

    ledger     who has written what, for every process of the study
    paths      which paths are looked after, and what their names suggest
    locks      which files the script shares on purpose
    sight      which of the other trials' files a trial sees
    view       where its reads and listings go
    changes    where its writes, renames and removals go
    wrappers   puts those behind `open`, `os.stat` and the rest

These serve the shim and the daemon:

    settling   what is done once an attempt has ended, with `tables` to add a trial's rows
    placing    what is done once a search has
    programs   the paths that a shell script or any other program names
"""
