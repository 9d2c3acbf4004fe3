"""Parses shell text with tree-sitter's grammar of bash, within the time that is left."""

import functools
import os
import re

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from intentcage.adapters.infer import marks
from intentcage.adapters.infer.needs import Budget

_CHUNK = 1024
# The grammar reads neither `<>` nor a pipe after `<<END >file`. It does read these, which need the same rights.
_READ_AND_WRITE = re.compile(r"(?<=[\s\d])<>(?=\s*[\w./])")
_DOCUMENT_THEN_FILE = re.compile(r"(<<-? ?['\"]?\w{1,64}['\"]?) ?(>>? ?[^\s|;&<>]{1,4096})")
# Private-use characters carry marks through the parser, which takes only UTF-8.
_SMUGGLED = {ord(mark): 0x10FF00 + n for n, mark in enumerate((marks.STAR, marks.DEEP, marks.UNKNOWN))}
_RESTORED = {carrier: mark for mark, carrier in _SMUGGLED.items()}


@functools.cache
def _bash() -> tree_sitter.Language:
    return tree_sitter.Language(tree_sitter_bash.language())


def parse(script: str, budget: Budget) -> Node:
    script = _DOCUMENT_THEN_FILE.sub(r"\2 \1", _READ_AND_WRITE.sub(">>", script))
    source = os.fsencode(marks.unmarked(script.translate(_SMUGGLED)))
    budget.spend(1 + len(source) // 200)

    def read(offset: int, _: object) -> bytes:
        return b"" if budget.late else source[offset : offset + _CHUNK]

    return tree_sitter.Parser(_bash()).parse(read).root_node


def decoded(raw: bytes) -> str:
    return os.fsdecode(raw).translate(_RESTORED)


def text(node: Node) -> str:
    return decoded(node.text or b"")
