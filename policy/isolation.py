"""Which images and kinds of isolation the rules admit, and which rights each kind cannot enforce."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.places import Places
from intentcage.policy.rules import Floor, Group
from intentcage.protocol import references
from intentcage.protocol.messages import Isolation
from intentcage.protocol.words import shown

LEAST_FOR_A_VM = 512 * 2**20

_NAMES = {Isolation.VM: "a microVM", Isolation.WASM: "WebAssembly"}


def image_pattern(text: str) -> str:
    if text == "*" or references.DIGEST.fullmatch(text):
        return text
    if text.startswith("sha256:") or text.count("*") > 3:
        raise ValueError(f"{text[:200]!r} must be a name with at most three stars, or sha256: and 64 hex digits")
    pattern = references.spelt_out(text)
    for filler in ("a", "1", "0" * 64):
        try:
            references.parse(pattern.replace("*", filler) + "".join(":t" for _ in re.findall(r"/[^:@]*\*$", pattern)))
        except ValueError:
            continue
        return pattern
    raise ValueError(f"{text[:200]!r} can name no image. Write it as python:3.*, ghcr.io/acme/* or oci:/srv/images/*")


def names_image(floor: Floor, reference: str) -> bool:
    """A star stands for any text, but in a registry's name for no slash."""
    for pattern in floor.images:
        host, slash, rest = ("", "", pattern) if pattern == "*" else pattern.partition("/")
        spelt = re.escape(host).replace(r"\*", "[^/]*") + slash + re.escape(rest).replace(r"\*", ".*")
        if re.fullmatch(spelt, reference):
            return True
    return False


def digests(floor: Floor) -> list[str]:
    return [pattern for pattern in floor.images if references.DIGEST.fullmatch(pattern)]


def unadmitted(floor: Floor, reference: str) -> str:
    return (
        f"sandbox.images: the rules do not allow the image {reference}. They allow: {', '.join(floor.images) or 'none'}"
    )


def objection(floor: Floor, kind: Isolation, *, with_image: bool) -> str | None:
    """Why a sandbox cannot have this kind of isolation under these rules."""
    if floor.isolation and kind != floor.isolation:
        return f"sandbox.isolation: the rules require the isolation {floor.isolation}, so {kind} is refused"
    if kind is Isolation.WASM and with_image:
        return "an image holds programs for Linux, so it cannot be used with the isolation wasm"
    in_vm = kind is Isolation.VM
    unenforced = {
        "profile": in_vm and floor.strict,
        "without": in_vm and floor.without,
        "memory": in_vm and floor.limits.memory < LEAST_FOR_A_VM,
        "capabilities": floor.capabilities,
        "agent_intents": floor.agent_intents,
    }
    if kind in _NAMES and (key := next((key for key, is_set in unenforced.items() if is_set), None)):
        remedy = f"It needs {LEAST_FOR_A_VM >> 20}MiB" if key == "memory" else "Use rules without that key"
        return f"sandbox.{key} cannot be enforced in {_NAMES[kind]}. {remedy}, or the isolation namespace."
    return None


def floor_under(floor: Floor, kind: Isolation) -> Floor:
    """wasmtime needs no process, program, socket or tracing, whatever the rules give commands."""
    return replace(floor, strict=True, without=frozenset(Group)) if kind is Isolation.WASM else floor


def _unenforced(rights: Rights, kind: Isolation) -> Iterator[str]:
    keys = {
        "local": rights.reach.local,
        "connect": rights.reach.sockets or (rights.reach.hosts and kind is Isolation.WASM),
        "publish": rights.reach.publish,
        "descriptor": rights.handover,
        "exec": rights.exec,
        "calls": rights.calls,
        "capabilities": rights.capabilities,
        "memory": rights.limits.memory,  # a guest's is fixed at its start
        "processes": rights.limits.processes,
    }
    return (key for key, is_set in keys.items() if is_set)


def check(rights: Rights, places: Places) -> None:
    """Raises Refusal for a right that this sandbox cannot give as the rules mean it."""
    if places.isolation in _NAMES and (key := next(_unenforced(rights, places.isolation), None)):
        remedy = ". For the rest of it, add without=network" if key in ("connect", "publish", "local") else ""
        raise Refusal(rights.rule, f"its right `{key}` cannot be enforced in {_NAMES[places.isolation]}{remedy}")
    for pattern in rights.read + rights.write if places.layer.root else ():
        tree = places.tree_of(pattern.prefix)
        if tree in places.layer.trees or (not tree and places.isolation is Isolation.VM):
            raise Refusal(rights.rule, f"the host's {shown(pattern.prefix)} cannot be leased: the image hides it")
