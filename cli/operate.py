"""intentcage ps, leases, revoke, freeze, thaw and kill: what an operator sees of live sandboxes, and does to them."""

import argparse
import json

import msgspec

from intentcage.cli.columns import columns
from intentcage.cli.say import say
from intentcage.client import Client
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.words import intent_words, listed, quoted, rights_words, safe, span
from intentcage.protocol.oversight import LeaseState, SandboxState
from intentcage.protocol.people import user_name

_SANDBOX = "a name, an id, or its first 4 or more digits"
_SHORTEST_ID = 4
_WIDEST = 117  # of a command's line
_EXAMPLES = {
    "ps": ["ps", "ps --json review", "ps -q | xargs -r intentcage freeze"],
    "leases": ["leases", "leases --rights review"],
    "revoke": ["revoke review         all its leases", "revoke 3fa9 l2        one of them"],
    "freeze": ["freeze review", "freeze 3fa9 77c0", "freeze --session claude-3fa94c"],
    "thaw": ["thaw review"],
    "kill": ["kill review"],
}


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n" + "".join(f"  intentcage {example}\n" for example in _EXAMPLES[name])
    if name == "revoke":
        parser.add_argument("sandboxes", nargs=1, metavar="SANDBOX", help=_SANDBOX)
        parser.add_argument("leases", nargs="*", default=[], metavar="LEASE", help="such as l2 (default: all)")
    elif name in ("ps", "leases"):
        parser.add_argument("sandboxes", nargs="*", metavar="SANDBOX", help=f"{_SANDBOX} (default: all)")
        parser.add_argument("--session", metavar="NAME", help="only those of this session")
        form = parser.add_mutually_exclusive_group()
        form.add_argument("--json", action="store_true", help="print a JSON list")
        if name == "ps":
            form.add_argument("-q", "--quiet", action="store_true", help="print only the ids")
        else:
            form.add_argument("--rights", action="store_true", help="show what each lease grants")
    else:
        which = parser.add_mutually_exclusive_group(required=True)
        which.add_argument("sandboxes", nargs="*", default=[], metavar="SANDBOX", help=_SANDBOX)
        which.add_argument("--session", metavar="NAME", help="all of this session's, such as a whole agent's")


def find(sandboxes: list[SandboxState], word: str) -> SandboxState:
    """An id comes before a name, so that nobody can turn an operator's `kill ID` aside by naming a sandbox so."""
    begun = len(word) >= _SHORTEST_ID
    found = [box for box in sandboxes if box.id == word] or [
        box for box in sandboxes if box.name == word or (begun and box.id.startswith(word))
    ]
    if not found:
        raise IntentcageError(f"there is no sandbox {word!r} that you may see. intentcage ps lists them.")
    if len(found) > 1:
        raise IntentcageError(f"{word!r} could be {' or '.join(box.id for box in found[:5])}. Give the whole id.")
    return found[0]


def _age(seconds: float) -> str:
    return span(int(seconds))


def _sandbox_row(box: SandboxState) -> tuple[object, ...]:
    state = "frozen" if box.frozen else "running" if box.commands else "idle"
    use = _age(box.age), f"{box.memory / 2**20:.1f}MiB", len(box.leases)
    user = user_name(box.uid).removeprefix("user ")
    return (
        box.id,
        box.name or "-",
        user,
        state,
        *use,
        listed(box.labels) or "-",
        box.session or "-",
        quoted(box.workspace),
    )


def sandbox_lines(sandboxes: list[SandboxState]) -> list[str]:
    """Each sandbox's commands stand under it."""
    rows = list(map(_sandbox_row, sandboxes))
    header, *table = columns("SANDBOX NAME USER STATE AGE MEMORY LEASES LABELS SESSION WORKSPACE", rows)
    lines = [header]
    for box, line in zip(sandboxes, table, strict=True):
        lines.append(line)
        for it in box.commands:
            lines.append(
                safe(f"  {it.id} (pid {it.pid}, {_age(it.age)}, {it.denials} denied) {listed(it.argv, ' ')}", _WIDEST)
            )
    return lines


def leases_of(sandboxes: list[SandboxState]) -> list[tuple[SandboxState, LeaseState]]:
    return [(box, lease) for box in sandboxes for lease in box.leases]


def lease_row(box: SandboxState, lease: LeaseState) -> tuple[str, ...]:
    intent = intent_words(lease.intent.name, lease.intent.params)
    why = f", why: {quoted(lease.intent.why)}" if lease.intent.why else ""
    return box.id, lease.id, lease.command or "all", lease.by, _age(lease.ttl + 0.999), intent + why


def _list(sandboxes: list[SandboxState], arguments: argparse.Namespace) -> list[str]:
    if arguments.subcommand == "ps":
        if arguments.json:
            return [json.dumps(msgspec.to_builtins(sandboxes))]
        return [box.id for box in sandboxes] if arguments.quiet else sandbox_lines(sandboxes)
    leases = leases_of(sandboxes)
    if arguments.json:
        return [json.dumps([{"sandbox": box.id, **msgspec.to_builtins(lease)} for box, lease in leases])]
    header, *table = columns("SANDBOX LEASE COMMAND BY LEFT INTENT", [lease_row(*each) for each in leases])
    lines = [header]
    for (_, lease), line in zip(leases, table, strict=True):
        lines += [line, f"  {rights_words(lease.rights)}"] if arguments.rights else [line]
    return lines


def _revoke(cage: Client, box: SandboxState, leases: list[str]) -> None:
    for lease in leases:
        if lease not in [each.id for each in box.leases]:
            raise IntentcageError(f"{box.id} has no live lease {lease!r}. intentcage leases lists them.")
    ends = [end for lease in leases for end in cage.revoke(box.id, lease)] if leases else cage.revoke(box.id)
    for end in ends:
        print(safe(f"revoked {end.lease} ({end.intent}) of {box.id}"))
        for holder in end.holders:
            print(safe(f"  {holder.fate} {quoted(holder.program)} (pid {holder.pid}): {holder.reason}"))
    if not ends:
        print(f"nothing to revoke in {box.id}")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.subcommand
    with Client.connect() as cage:
        live = cage.sandboxes()
        if name in ("ps", "leases"):
            named = [find(live, word) for word in arguments.sandboxes] or live
            for line in _list([box for box in named if arguments.session in (None, box.session)], arguments):
                print(line)
            if name == "ps" and not (arguments.json or arguments.quiet or arguments.sandboxes or arguments.session):
                for each in cage.stopped():
                    print(safe(f"{each.name} is stopped: {each.problem or f'its files in {each.image} are kept'}"))
            return 0
        if name == "revoke":
            _revoke(cage, find(live, arguments.sandboxes[0]), arguments.leases)
            return 0
        acts = {"freeze": (cage.freeze, "froze"), "thaw": (cage.thaw, "thawed"), "kill": (cage.kill, "ended")}
        act, done = acts[name]
        failure = None
        if not (words := arguments.sandboxes or [box.id for box in live if box.session == arguments.session]):
            raise IntentcageError(f"no sandbox that you may see has the session {arguments.session!r}.")
        for word in words:  # one that has just ended must not spare the others
            try:
                is_stopped = (
                    name == "kill"
                    and all(word != box.id for box in live)
                    and word in (each.name for each in cage.stopped())
                )
                act(id := word if is_stopped else find(live, word).id)
                print(f"{done} {id}", flush=True)
            except IntentcageError as problem:
                if failure:
                    say(str(failure))
                failure = problem
        if failure:
            raise failure
    return 0
