"""Holds a log's chain to its signed checkpoints: those in the log, and those that were kept elsewhere."""

import collections
import contextlib
import datetime
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from intentcage.cli.log import reader
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import chain, signatures
from intentcage.protocol.log.records import Checkpoint
from intentcage.protocol.log.words import counted

MOST_BETWEEN = 2_000_000  # records from one checkpoint to the next
FRESH_SECONDS = 60

Finding = tuple[str, bool]  # and whether it is a fault


def _seq(name: str) -> int:
    return int(name.partition(":")[0])


def key_text(given: str) -> str:
    """The key itself, or a file that has it."""
    if given.startswith("ed25519:") and not os.path.exists(given):
        return given.strip()
    try:
        with open(given, encoding="utf-8-sig", errors="replace") as file:
            return file.read(200).strip()
    except OSError as problem:
        raise IntentcageError(f"--key: cannot read {given}: {problem.strerror}") from None


def kept_in(path: str) -> Iterator[dict[str, Any]]:
    """On each line one as a receiver got it, or as the log has it."""
    found = False
    for number, line in enumerate(reader.lines(path), 1):
        if line := line.decode("utf-8-sig", "replace").strip().encode():
            try:
                fields = msgspec.json.decode(line, type=dict[str, Any])
                yield msgspec.to_builtins(msgspec.convert(fields.get("checkpoint", fields), Checkpoint))
            except (msgspec.DecodeError, RecursionError):
                raise IntentcageError(f"--checkpoints: line {number} of {path} is not a checkpoint") from None
            found = True
    if not found:
        raise IntentcageError(f"--checkpoints: {path} has no checkpoint")


class Signed:
    def __init__(self, key: str, kept: Iterable[dict[str, Any]]) -> None:
        try:
            self._key = signatures.parse_key(key)
        except ValueError:
            raise IntentcageError(
                "--key is not a key as `intentcage log key` prints it: ed25519: and 44 characters"
            ) from None
        checkpoints = [msgspec.convert(fields, Checkpoint) for fields in kept]
        if not all(signatures.is_signed(each, self._key) for each in checkpoints):
            raise IntentcageError("--checkpoints has one that was not signed with this key")
        self._awaited = {each.head for each in checkpoints}
        self._kept = len(self._awaited)
        self._recent = collections.OrderedDict[str, None]()
        self._first: int | None = None
        self._checkpoints = 0
        self._signed = 0
        self._unsigned = collections.deque[tuple[int, bytes]]()  # each with the start of its line, which has its time

    def step(self, line: bytes, link: chain.Link) -> Iterator[Finding]:
        if not link.intact:
            return
        self._first = link.seq if self._first is None else self._first
        self._recent[name := signatures.named(chain.Head(link.seq, link.hash))] = None
        self._awaited.discard(name)
        self._unsigned.append((link.seq, line[:64]))
        if len(self._recent) > MOST_BETWEEN:
            self._recent.popitem(last=False)
        if len(self._unsigned) > MOST_BETWEEN:
            self._unsigned.popleft()
        if b'"event":"log.checkpoint"' in line:
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                yield from self._check(msgspec.json.decode(line, type=Checkpoint), link)

    def _check(self, checkpoint: Checkpoint, link: chain.Link) -> Iterator[Finding]:
        if not signatures.is_signed(checkpoint, self._key):
            yield "this checkpoint was not signed with that key", True
            return
        named = [checkpoint.head, *filter(None, [checkpoint.previous]), *checkpoint.interrupted]
        if gone := [_seq(each) for each in named if each not in self._recent and _seq(each) >= (self._first or 0)]:
            yield f"record {min(gone)} is not the one that the daemon signed: the log was cut or rewritten", True
            return
        for each in checkpoint.interrupted:
            yield f"after record {_seq(each)}, another program than this daemon wrote to the log", False
        self._checkpoints += 1
        self._signed = max(self._signed, head := _seq(checkpoint.head))
        while self._unsigned and self._unsigned[0][0] <= head:
            self._unsigned.popleft()
        if self._unsigned and self._unsigned[-1][0] == link.seq:
            self._unsigned.pop()

    @staticmethod
    def _is_fresh(start: bytes) -> bool:
        try:
            stamp = start.partition(b'"time":')[2].partition(b",")[0]
            return abs(time.time() - msgspec.json.decode(stamp, type=datetime.datetime).timestamp()) < FRESH_SECONDS
        except (ValueError, OverflowError, msgspec.DecodeError):
            return False

    def finish(self) -> Iterator[Finding]:
        if gone := sorted(map(_seq, self._awaited)):
            more = f", and so are those of {counted(len(gone) - 1, 'more checkpoint')}" if gone[1:] else ""
            cause = "the log was cut or rewritten, or a file of it was not given"
            yield f"record {gone[0]}, which a checkpoint from elsewhere names, is not there{more}: {cause}", True
        if not self._checkpoints:
            yield (
                "no checkpoint vouches for these records: they were cut or written anew, or their daemon signs none",
                True,
            )
        elif self._unsigned:
            fresh = all(self._is_fresh(start) for _, start in self._unsigned)
            cause = "the daemon is about to" if fresh else "the log was cut or added to, or its daemon has died"
            yield (
                f"nothing signs {counted(len(self._unsigned), 'record')} after record {self._signed}: {cause}",
                not fresh,
            )

    def in_words(self) -> str:
        signed = f"signed: up to record {self._signed}, by {counted(self._checkpoints, 'checkpoint')}"
        if self._kept:
            return f"{signed}. It agrees with {counted(self._kept, 'checkpoint')} from elsewhere"
        return f"{signed}. Only a checkpoint from elsewhere shows that it was not cut just after one"
