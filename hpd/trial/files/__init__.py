"""Keeps the trials of a study from sharing files by accident.

A new path is its first writer's, and one that was there before the study is nobody's. A trial that
replaces or removes a path which is not its own is sent to its own folder, and its reads follow.

    ledger     who has written what, for every process of the study
    paths      which paths are looked after, and under which name
    view       where a trial's reads go, and what it sees of other trials' files
    changes    where its writes, renames and removals go
    wrappers   puts those two behind `open`, `os.stat` and the rest
    settling   what is done once an attempt, a script's search or the study has ended
    tables     adds a trial's rows to a table that all of them keep
    programs   the paths that a shell script or any other program names

The first five load before the script, so they import nothing that its modules could be named after.
"""
