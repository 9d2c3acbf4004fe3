"""Fuzzes the monitor's parser. `scripts/fuzz-monitor` does so for ten minutes."""

import itertools
import os
import random
import time
import typing

import msgspec

from intentcage.monitor import requests as r

OWNER = r.Owner(1000, (1000, 4), 70_000)
RECEIVER = r.Receiver(r.CALLER, (b"/bin/true", b"{text}"))
SAMPLES = [
    *(
        r.Confine(b"/state", b"/log", (b"/rules",), (RECEIVER,)),
        r.OwnView(),
        r.OpenLog(True),
        r.OpenIds(),
        r.ReadMarks(),
    ),
    *(
        r.Accept(),
        r.Keep(1),
        r.Release(1),
        r.View(1),
        r.Tree(1, b"/a", OWNER, True),
        r.Reopen(1, 2),
        r.Connect(1, b"/s"),
    ),
    *(r.Overlay(1, b"/a", b"/b", None, False), r.Notify(RECEIVER, 0)),
]
PACKETS = list(map(msgspec.msgpack.encode, SAMPLES))
# The first bytes of MessagePack's widest numbers, strings, arrays, maps and extensions, with a length of all ones.
WIDE = [bytes([kind]) + b"\xff" * size for kind in (0xC6, 0xC9, 0xCF, 0xD3, 0xDB, 0xDD, 0xDF) for size in (0, 4, 8)]


def mutated(dice):
    packet = bytearray(dice.choice(PACKETS))
    for _ in range(dice.randint(1, 4)):
        start = dice.randrange(len(packet) + 1)
        other = dice.choice(PACKETS)
        piece = other[dice.randrange(len(other)) :][: dice.randrange(24)]
        new = dice.choice([dice.randbytes(1), dice.randbytes(1), b"", piece, dice.choice(WIDE), b"\x91" * 2000])
        packet[start : start + dice.choice([0, 1, 1, len(new)])] = new
    return bytes(packet)


def test_there_is_a_sample_of_each_request_and_each_is_parsed():
    assert set(map(type, SAMPLES)) == set(typing.get_args(r.Request))
    assert [r.parse(packet, each.descriptors) for packet, each in zip(PACKETS, SAMPLES, strict=True)] == SAMPLES


def test_any_packet_is_refused_or_is_a_request_within_its_limits():
    seconds = int(os.environ.get("FUZZ_SECONDS", 0))
    dice, end, taken = random.Random(os.environ.get("FUZZ_SEED", "0")), time.monotonic() + seconds, 0
    for count in itertools.takewhile(lambda count: count < 50_000 or time.monotonic() < end, itertools.count()):
        try:
            request = r.parse(mutated(dice), descriptors := count % 2)
        except r.Refused:
            continue
        taken += 1
        assert request.descriptors == descriptors and 0 <= getattr(request, "ticket", 0) < 2**31
        assert r.parse(msgspec.msgpack.encode(request), descriptors) == request
    print(f"{count + 1} packets, of which {taken} were requests")
    assert 100 < taken < count / 2
