"""Reading and dropping capabilities: capabilities(7)."""

import ctypes
import errno
import struct
from collections.abc import Collection

from intentcage.kernel.credentials import prctl
from intentcage.kernel.libc import checked, libc, syscall

DAC_OVERRIDE = "dac_override"
CAPABILITIES = {DAC_OVERRIDE: 1, "net_bind_service": 10, "net_raw": 13}
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_CAPABILITY_VERSION_3 = 0x20080522
CAP_KILL, CAP_SYS_ADMIN = 5, 21


def empty_bounding_set(keep: Collection[str] = ()) -> None:
    kept = {CAPABILITIES[name] for name in keep}
    for number in range(64):
        if number not in kept and libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(number)):
            if ctypes.get_errno() != errno.EINVAL:  # EINVAL: past the last one that this kernel knows
                checked(-1)
            break


def leave_bounding_set(names: Collection[str]) -> None:
    for name in names:
        prctl(_PR_CAPBSET_DROP, CAPABILITIES[name])


def drop_capabilities(keep: Collection[str] = ()) -> None:
    """Keep only these, also across exec, and set no_new_privs."""
    mask = sum({1 << CAPABILITIES[name] for name in keep})
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    syscall("capset", header, struct.pack("6I", mask, mask, mask, 0, 0, 0))
    for name in keep:
        prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, CAPABILITIES[name])
    prctl(_PR_SET_NO_NEW_PRIVS, 1)


def keep_only_dac_override() -> None:
    mask = 1 << CAPABILITIES[DAC_OVERRIDE]
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    syscall("capset", header, struct.pack("6I", mask, mask, 0, 0, 0, 0))
    prctl(_PR_SET_NO_NEW_PRIVS, 1)


def _own_sets() -> "ctypes.Array[ctypes.c_uint32]":
    """Each half has: effective, permitted, inheritable."""
    sets = (ctypes.c_uint32 * 6)()
    checked(libc.capget(ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0)), sets))
    return sets


def has(capability: int) -> bool:
    return bool(_own_sets()[capability // 32 * 3] >> capability % 32 & 1)


def pass_capabilities_on() -> None:
    """Let programs that we run keep all our capabilities, as they would if our id were 0."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    sets = _own_sets()
    sets[2], sets[5] = sets[1], sets[4]
    syscall("capset", header, sets)
    for number in range((sets[4] << 32 | sets[1]).bit_length()):
        prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, number)
