"""Patterns as a rules file may spell them.

Rules are stricter than intents. What is special to a shell, to git or to Windows is plain text to us, and a forbid that
was written with it in mind would cover nothing.
"""

import re
from collections.abc import Callable, Collection

from intentcage.policy import patterns
from intentcage.policy.files.document import one_of
from intentcage.policy.patterns import Pattern
from intentcage.policy.rules import GIT, IGNORED, IMAGE, STDLIB, Template

_LITERAL = "or put a backslash before the character if it is part of the name"
_FOREIGN = (
    (r"^ | $", f"begins or ends with a space. Remove it, {_LITERAL}"),
    (r"^~[^/]|^\$\{?\w|\$\{\w|\$HOME\b|^%\w+%", f"has `~name` or a variable. Write `~/` for the home, {_LITERAL}"),
    (r"\{[^{}]*,[^{}]*\}", f"has a list in braces. Write one pattern for each item, {_LITERAL}"),
    (r"\?|\[[!^]?(\w-\w)+\]", f"has `?` or a range, and only stars are special. Write `*`, {_LITERAL}"),
    (r"^!", f"begins with `!`. Use a forbid's `except`, {_LITERAL}"),
    (r"\\[\w.]|^[A-Za-z]:/", "looks like a Windows path. Write `/` between folders, and no drive"),
)  # fmt: skip
_ESCAPE = re.compile(r"\\x[0-9a-fA-F]{2}|\\[^\w.]", re.DOTALL)


def pattern(text: str) -> Pattern:
    parsed = patterns.parse(text)
    if not text.isprintable():
        raise ValueError(
            f"the pattern {text[:200]!r} has a control or invisible character. "
            r"Write `/` between folders, and \xHH for each byte of such a character in a name."
        )
    bare = _ESCAPE.sub("\0", text)
    for hallmark, complaint in _FOREIGN:
        if re.search(hallmark, bare):
            raise ValueError(f"the pattern {text[:200]!r} {complaint}.")
    return parsed


def template(parameters: Collection[str] | None) -> Callable[[str], Template]:
    """None stands for parameters that could not be read."""

    def parse(text: str) -> Template:
        match = re.fullmatch(r"\{([\w-]+)\}(/.*)?", text, re.DOTALL)
        rest = "." + (match[2] or "") if match else text
        known = [*(parameters or ()), GIT, IGNORED, IMAGE, STDLIB]
        for name in known:
            if re.search(rf"(?<!\\)\{{{re.escape(name)}\}}", rest):
                raise ValueError(f"in {text[:200]!r}, {{{name}}} must stand alone or come first, before a slash")
        return Template(pattern(rest), one_of(known)(match[1]) if match and parameters is not None else None)

    return parse


def spelt(pattern: Pattern) -> str:
    """As a rule must spell it, where what is special to a shell needs a backslash."""
    if pattern == Pattern((), "home"):
        return "~"
    return re.sub(r"(\\.)|[{$?%]|^!|\[(?=[!^]?\w-\w)", lambda match: match[1] or "\\" + match[0], str(pattern))


def spelt_template(template: Template) -> str:
    rest = spelt(template.pattern)
    if template.parameter is None:
        return rest
    return f"{{{template.parameter}}}" if rest == "." else f"{{{template.parameter}}}/{rest}"
