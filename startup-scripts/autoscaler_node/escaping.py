"""Text from users, VMs, clouds and servers must not drive the reader's terminal, or pass for a line of ours."""

from __future__ import annotations

import re

_COLOUR_OR_CURSOR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Control characters, line separators, Unicode's Bidi_Control, and surrogates, which no encoding takes.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """For a name or a message: it loses nothing, and stays on one line."""
    return _CONTROL.sub(_escape, text)


def harmless(text: str) -> str:
    """For a log or another text of several lines: it keeps those and its tabs, and loses its colours."""
    lines = re.sub(r"\r+\n?", "\n", _COLOUR_OR_CURSOR.sub("", text))
    return _CONTROL.sub(lambda match: match[0] if match[0] in "\n\t" else _escape(match), lines)


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
