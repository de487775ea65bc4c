"""Checks `agent.conf`, which is stored where the whole ClearML workspace can read it."""

import re
from collections.abc import Iterator
from functools import lru_cache

from autoscaler.config.credentials import credential_lines
from autoscaler.config.hocon import BrokenHocon, OversizedHocon, UnresolvedHocon, include_lines, parse_hocon
from autoscaler.config.hocon_outline import STRING, without_comments
from autoscaler.config.mistakes import Key, Report

# The text is searched, not the parsed tree: a value that a later line overrides is stored all the same.
_CREDENTIAL = re.compile(
    r"""
      (?: password | passwd | (?<![a-z]) (?: secret | pass | token | authorization
                                           | (?:secret|access|account|api|private|storage) _?key ) )
      \\?"? [ \t]* [:=] \s* (?:\"\"\"|\\?")? (?P<value> [^\s",]* )
    | :// [^\s/:@]* : "? (?P<url_password> [^\s/@]+ ) @
    | -----BEGIN [A-Z\ ]* PRIVATE\ KEY
    """,
    re.IGNORECASE | re.VERBOSE,
)
_HARMLESS = re.compile(r"|\\|\$\{.*|\$[A-Z_][A-Z_0-9]*|[\[{#].*|(?i:true|false|null)[\]}]*")
_KEY_PAIR = re.compile(r'\bcredentials"?\s*[:=]?\s*\{(?=[^{}]*access_key)(?=[^{}]*secret_key)[^{}]*\}')
_HALF = re.compile(rf'((?:access|secret)_key"?[ \t]*[:=][ \t]*)(?:{STRING}|[^\s,}}"]+)')
_ADVICE = (
    "the whole ClearML workspace can read `conf`: use agent.git, or put it in agent.env and refer to it here as ${NAME}"
)


def public_conf(text: str) -> str:
    """For the bundle, line for line. VMs need no comments, and log in with a token and not with a pasted key pair."""
    return _KEY_PAIR.sub(lambda pair: _HALF.sub(r'\1""', pair[0]), without_comments(text))


def check_agent_conf(text: str, key: Key, report: Report) -> None:
    block = report.blocks.get(key)

    def in_config(line: int | None) -> int | None:
        return block + line - 1 if block and line else None

    if error := _fault(text):
        joined = not block and not isinstance(error, OversizedHocon)
        advice = ". YAML joins the lines of other strings, so write it as a `conf: |` block" if joined else ""
        report.add(key, f"{error}{advice}", in_config(error.line and error.line - 1))
    for line in include_lines(text):
        report.add(key, "`include` is not supported; write the settings themselves here", in_config(line))
    public = public_conf(text)
    for line in {*_credential_lines(public), *credential_lines(public)}:
        report.refuse(key, f"holds a credential, and {_ADVICE}", in_config(line))


@lru_cache(maxsize=16)  # An alias may give one text to every pool.
def _fault(text: str) -> BrokenHocon | None:
    try:
        # The agent gets it after other settings, so braces around the whole would break it.
        parse_hocon("agent {}\n" + text, environ={}, sections=())
    except UnresolvedHocon:
        pass  # Only the VM has those settings, and the variables.
    except BrokenHocon as error:
        return error
    return None


def _credential_lines(text: str) -> Iterator[int]:
    line, position = 1, 0
    for match in _CREDENTIAL.finditer(text):
        value = match["url_password"] or match["value"]
        if value is None or not _HARMLESS.fullmatch(value):
            line, position = line + text.count("\n", position, match.start()), match.start()
            yield line
