"""Parses shell text with tree-sitter's grammar of bash."""

import functools
import re

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from intentcage.inference.needs import WorkAllowance

# The grammar reads neither `<>` nor a pipe after `<<END >file`. It does read these, which need the same rights.
_READ_AND_WRITE = re.compile(r"(?<=[\s\d])<>(?=\s*[\w./])")
_DOCUMENT_THEN_FILE = re.compile(r"(<<-? ?['\"]?\w{1,64}['\"]?) ?(>>? ?[^\s|;&<>]{1,4096})")
# The scanner reads out of bounds on some characters beyond ASCII, and a mark is no character at all. So each of those
# is spelt in ASCII, between two of a control character that means nothing to a shell.
_NOT_ASCII = re.compile(r"[^\x02-\x7f]")
_SPELT = re.compile(r"\x01([0-9a-f]{1,6})\x01")


@functools.cache
def _bash() -> tree_sitter.Language:
    return tree_sitter.Language(tree_sitter_bash.language())


def parse(script: str, budget: WorkAllowance) -> Node:
    script = _DOCUMENT_THEN_FILE.sub(r"\2 \1", _READ_AND_WRITE.sub(">>", script))
    source = _NOT_ASCII.sub(lambda match: f"\x01{ord(match[0]):x}\x01", script).encode()
    budget.spend(1 + len(source) // 200)
    return tree_sitter.Parser(_bash()).parse(source).root_node


def decoded(raw: bytes) -> str:
    return _SPELT.sub(lambda match: chr(int(match[1], 16) % 0x110000), raw.decode())


def text(node: Node) -> str:
    return decoded(node.text or b"")
