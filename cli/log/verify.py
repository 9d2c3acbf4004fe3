"""intentcage log verify: walks the hash chain, and says where and how it is broken."""

import re
from typing import TYPE_CHECKING

from intentcage.cli.log import reader
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import chain
from intentcage.protocol.log.words import counted
from intentcage.protocol.words import printable

if TYPE_CHECKING:
    from intentcage.cli.log.signed import Signed

MOST_FINDINGS = 50


def _records(first: int, last: int) -> str:
    return f"record {first} is" if first == last else f"records {first} to {last} are"


class Walk:
    def __init__(self, anchors: list[str], signed: "Signed | None" = None) -> None:
        self._signed = signed
        self.first: chain.Link | None = None
        self.head: chain.Link | None = None  # the furthest so far
        self.records = self.faults = self._findings = 0
        self.anchors = {anchor.encode() for anchor in anchors}
        self._trusted = True  # whether the head's own end can be believed

    def tell(self, where: str, what: str, *, fault: bool = True) -> None:
        self.faults += fault
        self._findings += 1
        if self._findings <= MOST_FINDINGS:
            print(printable(f"{where}: {'' if fault else 'note: '}{what}"))
        elif self._findings == MOST_FINDINGS + 1:
            print("(further findings are only counted)")

    def step(self, where: str, link: chain.Link) -> None:
        self.records += 1
        self.first = self.first or link
        head = self.head
        if not link.intact:
            self.tell(where, f"record {link.seq} was edited: its hash does not fit its text")
        elif head and self._trusted and not self._follows(where, head, link):
            return
        if link.intact:
            self.anchors.discard(link.hash)
        self.head = link
        self._trusted = link.intact

    def _follows(self, where: str, head: chain.Link, link: chain.Link) -> bool:
        """Whether the chain goes on from this record. If not, it strayed here from an earlier place."""
        between = _records(head.seq + 1, link.seq - 1)
        if link.prev == head.hash:
            if link.seq > head.seq + 1:
                self.tell(where, f"{between} lost: the daemon could not write to the log", fault=False)
        elif link.prev == chain.START.hash:
            self.tell(where, f"a chain begins after record {head.seq}: this record was moved, or a new log was begun")
        elif link.seq > head.seq + 1:
            self.tell(where, f"{between} missing here: dropped, or moved")
        elif link.seq == head.seq + 1:
            self.tell(where, f"record {link.seq} does not follow from record {head.seq}: one of them was replaced")
        else:
            self.tell(where, f"record {link.seq} is out of order or repeated: it comes after record {head.seq}")
            return False
        return True

    def read(self, path: str) -> None:
        for number, line in enumerate(reader.lines(path), 1):
            if link := chain.link_of(line):
                self.step(f"{path}:{number}", link)
                for what, fault in self._signed.step(line, link) if self._signed else ():
                    self.tell(f"{path}:{number}", what, fault=fault)
            elif reader.parse(line, path):
                self.tell(f"{path}:{number}", "this record has no hash: it was added or edited")
            elif line.strip():
                torn = b'{"v":'.startswith(line.rstrip(b"\n")[:5])
                what = "a torn line, as a crash or a full disk leaves one" if torn else "this line is not a record"
                self.tell(f"{path}:{number}", what, fault=not torn)


def verify(paths: list[str], anchors: list[str], signed: "Signed | None" = None) -> int:
    for anchor in anchors:
        if not re.fullmatch("[0-9a-f]{32}", anchor):
            raise IntentcageError(f"--has: {anchor!r} is not a record's hash, which has 32 hexadecimal digits")
    walk = Walk(anchors, signed)
    for path in paths:
        walk.read(path)
    for hash in sorted(walk.anchors):
        walk.tell(paths[-1], f"no record has the hash {hash.decode()}: the log was cut short or written anew")
    for what, fault in signed.finish() if signed else ():
        walk.tell(paths[-1], what, fault=fault)
    if walk.faults:
        print(f"broken: {counted(walk.faults, 'fault')} in {counted(walk.records, 'record')}")
    elif walk.first and walk.head:
        earlier = "" if walk.first.prev == chain.START.hash else "; earlier ones were not given"
        print(f"intact: {counted(walk.records, 'record')}, {walk.first.seq} to {walk.head.seq}{earlier}")
        print(f"last hash: {walk.head.hash.decode()}")
        if signed:
            print(signed.in_words())
    else:
        print("empty: there is no record to verify")
    return 1 if walk.faults or not walk.records else 0
