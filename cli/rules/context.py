"""What the `rules` subcommands share: the rules that are meant, and the places that a sandbox would have."""

import os
import sys
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from intentcage.adapters.local_rules import chosen, home_of, surveyed
from intentcage.cli.log import reader
from intentcage.client import Client, core, packages, toolchain
from intentcage.client.errands.runner import hosts_of_gh
from intentcage.daemon import rules_file
from intentcage.daemon.files.findings import Remote
from intentcage.daemon.indexes import Indexes
from intentcage.daemon.leases.admission import Admission
from intentcage.daemon.leases.asking import Asking
from intentcage.daemon.linux.tree import layout, plan
from intentcage.daemon.log import stored_rules
from intentcage.daemon.sandbox.remotes import Remotes
from intentcage.policy.files.load import load
from intentcage.policy.files.show import render, with_origins
from intentcage.policy.files.source import RulesError
from intentcage.policy.files.values import user_id
from intentcage.policy.intents import Params, Rights
from intentcage.policy.patterns import is_under
from intentcage.policy.places import IMAGINED, Beside, Places, as_given
from intentcage.policy.rulebook import Rulebook
from intentcage.policy.rules import Access, Rules
from intentcage.policy.tools.judge import Judge
from intentcage.policy.tools.replay import JudgeFor
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import lines, records
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.messages import Intent
from intentcage.protocol.oversight import StoredRules
from intentcage.protocol.words import printable, unescaped

_EXAMPLE_REMOTE = "https://github.com/example/project.git"


def show(line: str) -> None:
    sys.stdout.buffer.write(printable(line).encode() + b"\n")


def _as_shown(text: str, name: str, digest: str, origins: list[list[str]]) -> Rulebook:
    try:
        return Rulebook(with_origins(replace(load(text.encode(), name), digest=digest), origins))
    except RulesError as problem:
        raise IntentcageError(str(problem)) from None


def as_stored(rules: Rules) -> Rulebook:
    """Without what is never stored."""
    return _as_shown(render(rules), rules.digest, rules.digest, [])


def is_digest(path: str) -> bool:
    return path.startswith("sha256:")


def stored(digest: str) -> StoredRules:
    """With no daemon set up, those of the caller's embedded ones."""
    if not core.is_set_up():
        return stored_rules.find(digest, os.environ)
    with Client.connect() as cage:
        return cage.stored_rules(digest)


def read_rulebook(path: str | None) -> Rulebook:
    """Without a file, the rules that `intentcage run` would meet."""
    if path is not None and is_digest(path):
        found = stored(path)
        return _as_shown(found.text, found.digest, found.digest, [])
    if path is not None or not core.is_set_up():
        return rules_file.read(path)
    with Client.connect() as cage:
        in_force = cage.rules()
    return _as_shown(in_force.text, "the daemon's rules", in_force.digest, in_force.origins)


def uid_of(user: str | None) -> int:
    try:
        return os.geteuid() if user is None else user_id(user)
    except ValueError as problem:
        raise IntentcageError(f"--user: {problem}") from None


def _is_own(access: Access, path: bytes) -> bool:
    places = (*layout.SCRATCH, *layout.DEVICES, *([b"/proc"] if access is Access.READ else []))
    return any(is_under(path, place) for place in places)


def _floor_trees(rules: Rules, places: Places) -> list[bytes]:
    return [places.bind(pattern).prefix for pattern in rules.floor.read]


def _with_remotes(places: Places, gh: list[str]) -> Places:
    reached = Remotes([Remote("", url) for url in places.remotes], has_client=True, has_stubs=True, signs=True, gh=gh)
    return replace(places, errands=reached.for_commands, forges=reached.forges)


def _places(rulebook: Rulebook, rules: Rules, workspace: bytes, home: bytes, toolchains: list[bytes]) -> Places:
    """As daemon/linux/tree/host_trees.py finds them, but with nothing opened or mounted."""
    places = surveyed(rulebook, rules, workspace, home)
    wanted = [*_floor_trees(rules, Places(workspace, home)), *toolchains, *places.git, places.top]
    trees = (*plan.system_trees(), *(os.path.realpath(tree) for tree in wanted if not is_under(tree, workspace)))
    rows = rules.all_tools
    configured = Indexes(packages.configured(os.environ, os.fsdecode(workspace), rows).indexes, rows)
    places = replace(_with_remotes(places, hosts_of_gh(os.environ)), toolchains=layout.SYSTEM)
    return replace(places, trees=trees, indexes=configured.patterns, index_paths=configured.paths)


def judge_here(rulebook: Rulebook, workspace: str, uid: int) -> Judge:
    if not os.path.isdir(workspace):
        raise IntentcageError(f"cannot use the workspace {workspace}: it is not a folder")
    named = os.fsencode(os.path.abspath(workspace))
    rules = chosen(rulebook, uid)
    toolchains = list(map(os.fsencode, toolchain.surroundings(os.fsdecode(named), os.environ)[0]))
    places = _places(rulebook, rules, os.path.realpath(named), home_of(uid), toolchains)
    return Judge(rules, replace(places, alias=b"" if named == places.workspace else named), _is_own, os.path.realpath)


def judge_anywhere(rules: Rules) -> Judge:
    """For examples, whose verdicts must be the same on every machine. The repository has a remote on GitHub."""
    trees = (*IMAGINED.trees, *_floor_trees(rules, IMAGINED))
    public = Indexes([], rules.all_tools)
    places = _with_remotes(replace(IMAGINED, remotes=(_EXAMPLE_REMOTE,)), ["github.com"])
    return Judge(rules, replace(places, trees=trees, indexes=public.patterns, index_paths=public.paths), _is_own)


def judge_of_log(rulebook: Rulebook) -> JudgeFor:
    """The log has a sandbox's workspace, home and trees. Its links and git folders are taken as they are now."""
    known: dict[tuple[int, str, str], tuple[Rules, Places]] = {}

    def judge(line: LoggedRecord, started: records.SandboxStarted) -> Judge:
        if (key := (line.uid, started.workspace, started.home)) not in known:
            workspace = unescaped(started.workspace)
            rules = chosen(rulebook, line.uid)
            if not workspace.startswith(b"/") or b"\0" in workspace + unescaped(started.home):
                raise IntentcageError(f"record {line.seq} of the log names no workspace")
            known[key] = rules, _places(rulebook, rules, workspace, unescaped(started.home) or home_of(line.uid), [])
        rules, places = known[key]
        added = [Beside(unescaped(text), had) for text, had in map(as_given, started.added)]
        places = replace(places, beside=tuple(added), trees=(*places.trees, *(each.path for each in added)))
        return Judge(rules, places, real=os.path.realpath)

    return judge


def admit(
    judge: Judge,
    name: str,
    params: Params,
    kept: Collection[str] = (),
    with_command: bool = True,
    in_mandate: bool = True,
) -> tuple[Rights, list[str]]:
    """As the daemon would. Returns the rights and the rules that want a person's yes, or raises Refusal."""
    admission = Admission(judge.rules, judge.places)
    intent = Intent(name, {key: list(values) for key, values in params.items()})
    asking = Asking(intent, None, descriptor=0 if "fd" in params else None)
    admitted = replace(admission.check(asking, kept, with_command=with_command), in_mandate=in_mandate)
    return admitted.rights, list(admission.questions(admitted, kept))


def _typed(fields: dict[str, Any], log: str) -> LoggedRecord:
    try:
        line = lines.typed(fields, strict=True)
        if isinstance(line.record, records.Call):
            Access(line.record.access)
    except (ValueError, msgspec.ValidationError) as problem:
        raise IntentcageError(f"record {fields.get('seq')} of {log} is damaged: {problem}") from None
    return line


def logged(log: str, sandbox: str | None = None) -> Iterator[LoggedRecord]:
    """Of one sandbox, by its id or its name, or of all."""
    wanted = {sandbox}
    found = False
    for fields in reader.records(log):
        line = _typed(fields, log)
        if isinstance(line.record, records.SandboxStarted) and line.record.name == sandbox:
            wanted.add(line.sandbox)
        if line.sandbox and (sandbox is None or line.sandbox in wanted):
            found = True
            yield line
    if not found:
        raise IntentcageError(f"{log} has no records of {f'the sandbox {sandbox}' if sandbox else 'any sandbox'}")
