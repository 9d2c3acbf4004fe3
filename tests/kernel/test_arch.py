"""Each column of the table is held to libseccomp's own tables, and so is what the filters for it do."""

import errno
import os
import re
import socket
import struct
import termios

import pyseccomp
import pytest

from intentcage.broker import allowed, filters
from intentcage.kernel import arch
from intentcage.kernel.namespaces import CLONE_NEWUSER, CLONE_THREAD
from intentcage.policy.rules import Group
from tests.support import ROOT

AUDIT = {"x86_64": pyseccomp.Arch.X86_64, "aarch64": pyseccomp.Arch.AARCH64}
ENOSYS = pyseccomp.ERRNO(errno.ENOSYS)
FIRST_SHARED_NUMBER = 424
FILTERS = {
    "floor": lambda machine: filters.command_filter(False, frozenset(), False, machine).program,
    "reads": lambda machine: filters.command_filter(True, frozenset(), False, machine).program,
    "no groups": lambda machine: filters.command_filter(True, frozenset(Group), False, machine).program,
    "strict": lambda machine: filters.command_filter(True, frozenset(Group), True, machine).program,
    "exceptions": lambda machine: filters.exceptions_filter(False, machine),
    "broker": lambda machine: filters.own_filter(allowed.BROKER, machine),
    "relay": lambda machine: filters.own_filter(allowed.RELAY, machine),
}
ARGUMENTS = [
    (),
    (CLONE_NEWUSER,),
    (CLONE_THREAD,),
    (0, os.O_WRONLY, os.O_WRONLY),
    (0, os.W_OK, os.W_OK),
    (0, termios.TIOCSTI),
    (socket.AF_UNIX, socket.SOCK_DGRAM),
    (socket.AF_VSOCK,),
]


def named(machine):
    """Every call that libseccomp knows there."""
    found = {}
    for number in range(1024):
        try:
            found[pyseccomp.resolve_syscall(AUDIT[machine], number).decode()] = number
        except ValueError:
            continue
    return found


def verdict(program, audit, number, *arguments):
    """Runs classic BPF on a struct seccomp_data, since this kernel cannot be given another machine's call."""
    data, at, value = struct.pack("iIQ6Q", number, audit, 0, *(*arguments, *[0] * 6)[:6]), 0, 0
    while True:
        code, yes, no, constant = struct.unpack_from("HBBI", program, at * 8)
        at += 1
        if code == 0x06:
            return constant
        if code == 0x20:
            value = struct.unpack_from("I", data, constant)[0]
        elif code == 0x54:
            value &= constant
        elif code == 0x05:
            at += constant
        else:
            at += yes if {0x15: value == constant, 0x25: value > constant, 0x35: value >= constant}[code] else no


@pytest.mark.parametrize("machine", arch.MACHINES)
def test_a_columns_numbers_are_libseccomps(machine):
    column, known = arch.MACHINES[machine], named(machine)
    assert column.audit == AUDIT[machine]
    for name, number in column.numbers.items():
        assert known[name] == number if name in known else number >= FIRST_SHARED_NUMBER, name
        assert name in known or number not in known.values(), name
    assert not column.successors.keys() & known.keys()
    assert set(column.successors.values()) <= known.keys()


@pytest.mark.parametrize("kind", FILTERS)
def test_a_filter_for_aarch64_answers_each_call_as_the_one_for_x86_64_does(kind):
    programs, calls = {m: FILTERS[kind](m) for m in AUDIT}, {m: named(m) for m in AUDIT}

    def answers(machine, name):
        return [verdict(programs[machine], AUDIT[machine], calls[machine][name], *each) for each in ARGUMENTS]

    successors = arch.MACHINES["aarch64"].successors
    kinds = set()
    for name in calls["aarch64"].keys() & calls["x86_64"].keys():
        theirs, ours = answers("aarch64", name), answers("x86_64", name)
        older = [answers("x86_64", old) for old, new in successors.items() if new == name]
        assert theirs == ours or (set(ours) == {ENOSYS} and set(theirs) in map(set, older)), name
        kinds.update(theirs)
    assert {pyseccomp.ALLOW} < kinds
    for old, new in successors.items():
        assert set(answers("x86_64", old)) == {ENOSYS} or set(answers("aarch64", new)) != {ENOSYS}, old
    for foreign in (pyseccomp.Arch.ARM, pyseccomp.Arch.X86_64):
        assert {verdict(programs["aarch64"], foreign, number) for number in range(512)} == {ENOSYS}


@pytest.mark.parametrize("machine", arch.MACHINES)
def test_the_broker_knows_each_trapped_call_by_its_number_on_that_machine(machine):
    compiled, known = filters.command_filter(True, frozenset(Group), False, machine), named(machine)
    notified = {
        number: name
        for name, number in known.items()
        if any(verdict(compiled.program, AUDIT[machine], number, *each) == pyseccomp.NOTIFY for each in ARGUMENTS)
    }
    assert {"openat", "clone", "mount"} <= set(notified.values())
    assert notified.items() <= compiled.trapped.items()


@pytest.mark.parametrize("machine", arch.MACHINES)
def test_no_call_that_a_process_is_allowed_is_lost_on_a_machine_that_lacks_it(machine):
    wanted = {name for group in (allowed.STRICT, allowed.BROKER, allowed.RELAY) for name in group.calls.split()}
    there = {*named(machine), *arch.MACHINES[machine].successors, *arch.MACHINES[machine].numbers}
    assert wanted - there <= {"arch_prctl"}  # aarch64 sets its thread pointer with no call


def test_no_other_source_file_makes_a_call_by_its_number_or_spells_out_a_flag_of_open():
    spelt = re.compile(r"syscall\(\s*\d+,|\bO_[A-Z]+ *= *\d")
    sources = [path for marker in ROOT.glob("*/py.typed") for path in marker.parent.rglob("*.py")]
    assert ROOT / "kernel/files.py" in sources
    assert [path for path in sources if spelt.search(path.read_text())] == []
