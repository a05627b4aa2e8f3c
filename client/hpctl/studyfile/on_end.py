"""Reads `on_end`, the command that runs when a study ends. It has no macros."""

import re
from pathlib import PurePath

from hpctl.studyfile.command import SHELLS, check_first_word, check_size, typed_words
from hpctl.studyfile.node import Node

_REMEDY = """Run a shell yourself: sh -c 'echo "$HPD_STUDY_NAME ended" >> ended.log'"""


def read_on_end(node: Node) -> list[str]:
    words = [word for _, word in typed_words(node, literal_remedy=_REMEDY)]
    check_first_word(node, words[0] if words else "", _REMEDY)
    check_size(node, sum(map(len, words)))
    if all(PurePath(word).name not in SHELLS for word in words):
        for word in words:
            if variable := re.search(r"\$\{[^{}]{1,60}\}|\$[A-Za-z_]\w{0,60}", word):
                node.note(f"no shell expands {variable[0]}, so it is passed as it is. {_REMEDY}")
    return words
