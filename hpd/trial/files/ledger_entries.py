"""What a study's ledger knows of each path and of each trial."""

from __future__ import annotations

#: Stands for the trial where a file belongs to the study, but to no one trial.
NOBODY = -2

# What a trial has done at a path where it has a private version.
FOUND_MISSING = "missing"  # it had looked for the file in vain
IN_TRAINING = "training"  # its training had begun when it first wrote it
APPENDED = "appended"
MAY_HAVE_HEADING = "heading"  # it appended to a sheet in a folder that trials made
RELOADED = "reloaded"  # it found the file missing, and later loaded and saved its own
RESUMED = "resumed"  # it had read the user's model there


class Stamp(tuple[int, ...]):
    """A file's inode, size and time of modification, which a rename or a chmod leaves alone."""

    @property
    def size(self) -> int:
        return self[1]

    def is_like(self, other: Stamp | None) -> bool:
        """Holds for a file and its copy too, as that keeps the size and the time."""
        return other is not None and self[1:] == other[1:]

    def __str__(self) -> str:
        return ",".join(map(str, self))


class Entry:
    """What is known of one path."""

    def __init__(self) -> None:
        self.maker: int | None = None  # the trial whose version lies at the path itself
        self.study = 0  # the study that last put a file there
        self.pid = 0  # the process that made it
        self.stamp: Stamp | None = None  # as its maker left it
        self.written_at = 0.0  # when a file was last made at the path or below it
        self.was_made = False  # a trial has made it, at some time
        self.is_output = False  # it was written in training, or more than once
        self.is_rewritten = False
        self.is_shared = False  # it is appended to or a table, or a folder that several use
        self.is_table = False
        self.is_reloaded = False  # see RELOADED
        self.is_cache = False  # two trials have written the same bytes
        self.differs = False  # two trials have written different bytes
        self.is_half_written = False  # its maker is being stopped while it writes the file
        self.private: set[int] = set()  # the trials that have a private version, or removed one
        self.borrowers: set[int] = set()  # the trials that read it before their training
        self.lender: int | None = None  # the trial whose version they read

        self.is_folder = False
        self.covers_files = False  # the files in it are its maker's, and have no entries
        self.has_files = self.has_outputs = False  # at any depth
        self.is_unfinished = False  # it was found missing, and no trial has filled it yet
        self.is_abandoned = False  # a trial was stopped while it filled it

        # These concern programs that are not Python, whose reads and writes hpd cannot see.
        self.named_by: set[int] = set()  # up to two trials of each study whose programs name it
        self.was_missing = False  # when a program first named it
        self.is_program_output = False
        self.is_program_cache = False  # a trial has completed its turn without writing it
        self.preparer: int | None = None  # the trial whose program makes it, as it was missing

    @property
    def acts_as_output(self) -> bool:
        """Whether it is or holds an output, unless trials have only ever written the same bytes."""
        return (self.is_output or self.has_outputs) and (self.differs or not self.is_cache)

    @property
    def is_unshared_file(self) -> bool:
        return not (self.is_folder or self.is_shared)

    @property
    def is_python_file(self) -> bool:
        """Whether it is an unshared file all of whose writes hpd should see."""
        return self.is_unshared_file and not self.named_by

    def is_by_another(self, trial: int | None) -> bool:
        return self.maker not in (None, trial)


class Member:
    """What is known of one trial."""

    def __init__(self) -> None:
        self.is_live = False  # an attempt has left a record, and has yet to end
        self.is_training = False
        self.is_writing = False  # it has yet to read anything that it made
        self.has_turn = False
        self.is_held = False  # its attempt waits to start
        self.pid = 0  # of its shim
        self.written_at = 0.0
        self.paths: set[str] = set()  # all that it has made, or has a private version of
        #: Its private versions that have yet to be compared with those at their paths, each with
        #: what it has done there, such as FOUND_MISSING.
        self.unsettled: dict[str, set[str]] = {}
        self.borrowed: set[str] = set()  # in this attempt
        self.preparing: set[str] = set()  # what its programs are making, as it was missing
        self.filling: set[str] = set()  # the unfinished folders that this attempt is filling
        self.links: set[str] = set()  # its private versions that are symbolic links
        self.moved: dict[str, str] = {}  # output folders, with their places in its own folder
