"""Finds the scripts whose lines YAML has joined, as it does in any text but a `|` block."""

import re
from itertools import pairwise

from ruamel.yaml.nodes import ScalarNode

# A program that writes YAML wraps long quoted lines after this column.
_WRAPPED_AT = 78
_GOES_ON = re.compile(r".*(&&|[;|,{\[]|(^|;\s*)(then|do|else))\n.*|.*\n(&&|[|}\]]|--?[A-Za-z]|\w+://).*")
_COMMENT = re.compile(r"""(^["']?|\s)(#|//)""")


def joined_line(node: ScalarNode) -> int | None:
    """The first line that is joined to the next, unless the two read as one command or setting."""
    if node.style == "|":
        return None
    first = int(node.start_mark.line) + 1
    lines = node.start_mark.buffer[node.start_mark.pointer : node.end_mark.pointer].split("\n")
    if node.style == ">":
        first, lines = first + 1, lines[1:]
    for number, (line, following) in enumerate(pairwise(lines), first):
        upper, lower = line.strip(), following.strip()
        if not (upper.strip("\"'") and lower.strip("\"'")):
            continue
        if node.style == ">":
            is_joined = f"{upper} {lower}" in node.value
        else:
            width = len(line) + (node.start_mark.column if number == first else 0)
            is_joined = width < _WRAPPED_AT and not (node.style == '"' and upper.endswith(("\\", "\\n")))
        if is_joined and (_COMMENT.search(upper) or not _GOES_ON.fullmatch(f"{upper}\n{lower}")):
            return number
    return None
