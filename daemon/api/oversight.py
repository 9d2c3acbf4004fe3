"""The methods of io.intentcage.oversight. A caller oversees its own sandboxes, and an operator all."""

from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from intentcage.daemon.api import allowing, metrics
from intentcage.daemon.caller import Caller, Waiting
from intentcage.daemon.log import stored_rules
from intentcage.daemon.sandbox.sandbox import Sandbox
from intentcage.daemon.supervisor import Supervisor
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import clock
from intentcage.policy import ports
from intentcage.policy.files import show
from intentcage.policy.files.spelling import spelt_template
from intentcage.policy.network import Level
from intentcage.policy.oversight import Person
from intentcage.policy.rules import Rules
from intentcage.protocol import messages as m
from intentcage.protocol import oversight as o
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.people import user_name
from intentcage.protocol.words import format_intent


def _state(sandbox: Sandbox) -> o.SandboxState:
    now = clock.now()
    commands = [
        o.CommandState(each.id, each.processes.pid, each.argv, now - each.started_at, each.denied)
        for each in sandbox.commands.live()
    ]
    leases = [
        o.LeaseState(
            id=each.id,
            intent=replace(each.asking.intent, why=each.rights.why),
            command=each.command,
            by=each.asking.by,
            ttl=max(0, each.deadline - now),
            age=now - each.granted_at,
            rights=each.listing,
        )
        for each in sandbox.leases.granting()
    ]
    return o.SandboxState(
        id=sandbox.id,
        name=sandbox.name,
        uid=sandbox.caller.uid,
        workspace=sandbox.workspace,
        age=now - sandbox.started_at,
        frozen=sandbox.freezer.frozen,
        labels=sorted(sandbox.leases.labels),
        memory=sandbox.backend.memory(),
        commands=commands,
        leases=leases,
        session=sandbox.session,
    )


_described: list[tuple[Rules, o.RulesInForce]] = []  # the latest


def rules_for(supervisor: Supervisor, caller: Caller) -> o.RulesInForce:
    """Each inferred command needs them, and they take milliseconds to print."""
    rules = supervisor.in_force(caller).rules
    if not _described or _described[0][0] is not rules:
        _described[:] = [(rules, _describe(rules))]
    return _described[0][1]


def _describe(rules: Rules) -> o.RulesInForce:
    intents = []
    on_reading = [forbid for forbid in rules.forbids if forbid.read]
    for rule in rules.intents.values():
        paths = o.ParameterKind.OUTSIDE if rule.outside else o.ParameterKind.PATHS
        hosts = o.ParameterKind.HOSTS
        params = {key: o.Parameter(paths, list(map(str, each.within))) for key, each in rule.params.items()}
        params |= {key: o.Parameter(hosts, list(map(str, within))) for key, within in rule.host_params.items()}
        for key, spans in rule.port_params.items():
            params[key] = o.Parameter(o.ParameterKind.PORTS, list(map(ports.spelt, spans)))
        params |= {key: o.Parameter(o.ParameterKind.SERVERS, list(some)) for key, some in rule.local_params.items()}
        limits = rule.ttl, rule.max_ttl, rule.approval, sorted(rule.labels), rule.mandate
        lifts = any(rule.name in forbid.unless for forbid in on_reading)
        secret = lifts or "private" in rule.labels or rule.reach.credentials or rule.descriptor
        intents.append(o.IntentRule(rule.name, rule.about, params, show.rights(rule), *limits, not secret))
    unreadable = [
        o.Unreadable(list(map(spelt_template, forbid.read)), list(map(spelt_template, forbid.excepted)))
        for forbid in on_reading
    ]
    offline = rules.network.level is Level.NONE
    tools = msgspec.to_builtins(rules.tools)
    return o.RulesInForce(rules.digest, intents, show.render(rules), show.origins(rules), unreadable, offline, tools)


def _require_operator(person: Person, what: str) -> None:
    if not person.is_operator:
        raise IntentcageError(f"only an operator may {what}")


async def _remembered(supervisor: Supervisor, person: Person) -> list[o.RememberedAnswer]:
    store = supervisor.storage.remembered
    users = store.users() if person.is_operator else [person.uid]
    return await in_own_thread(lambda: [answer for uid in users for answer in store.of(uid)])


def operate(supervisor: Supervisor, caller: Caller, id: str, action: str) -> Sandbox:
    """The sandbox, once the log says who did this to it."""
    sandbox = supervisor.sandboxes.overseen(supervisor.person(caller), id)
    if not sandbox.life.ending:
        sandbox.log.write(records.Operated(action, caller.uid))
    return sandbox


async def perform(
    supervisor: Supervisor,
    caller: Caller,
    request: m.Strict,
    waiting: Waiting,
    send: Callable[[m.Value], Awaitable[None]],
) -> m.Value:
    person = supervisor.person(caller)
    sandboxes = supervisor.sandboxes
    match request:
        case o.List():
            return o.Listed(
                [_state(s) for s in sandboxes.running() if person.is_operator or s.caller.uid == caller.uid]
            )
        case o.RevokeAll():
            leases = operate(supervisor, caller, request.sandbox, "revoke").leases
            live = list(leases.live)
            await leases.end_all(m.Cause.REVOKED, reason=f"{user_name(caller.uid)} revoked it")
            return o.RevokedAll([leases.ended[id] for id in live if id in leases.ended])
        case o.Freeze():
            sandbox = operate(supervisor, caller, request.sandbox, "freeze")
            await sandbox.freezer.freeze(f"{user_name(caller.uid)} froze it", by_owner=caller.uid == sandbox.caller.uid)
        case o.Thaw():
            if not sandboxes.overseen(person, request.sandbox).freezer.owner_may_thaw:
                _require_operator(person, "thaw a sandbox that an operator or an alert has frozen")
            await operate(supervisor, caller, request.sandbox, "thaw").freezer.thaw()
        case o.Label():
            await sandboxes.own(caller.uid, request.sandbox).leases.add_labels(request.labels, request.why or "")
        case o.ListRequests():
            only = sandboxes.overseen(person, request.sandbox).life if request.sandbox else None
            with waiting():
                found = await supervisor.approvals.requests(person, only, request.known, bool(request.onlooker))
                return o.Requests(found)
        case o.Answer():
            supervisor.approvals.answer(person, request)
        case o.ListRemembered():
            return o.Remembered(await _remembered(supervisor, person))
        case o.Forget():
            answer = next((each for each in await _remembered(supervisor, person) if each.id == request.answer), None)
            if answer is None:
                raise IntentcageError(f"you have no remembered answer {request.answer[:40]!r}")
            supervisor.storage.remembered.remove(answer)
            told = records.text(answer.workspace), records.text(format_intent(answer.intent))
            supervisor.log.write(records.AnswerForgotten(answer.id, *told), caller.uid)
        case o.Allow():
            rules = supervisor.in_force(caller).rules
            answers = await in_own_thread(lambda: allowing.allow(supervisor.storage.remembered, rules, caller, request))
            for each in answers:
                told = records.text(each.workspace), records.text(format_intent(each.intent))
                supervisor.log.write(records.AnswerRemembered(each.id, *told), caller.uid)
            return o.Remembered(answers)
        case o.TellOfEmbedded():
            where = map(records.text, (request.workspace, request.rules, request.session))
            supervisor.log.write(records.AgentEmbedded(*where), caller.uid)
        case o.GetTools():
            rules = supervisor.in_force(caller).rules
            return o.ToolsInForce(
                {} if rules.floor.hosted else msgspec.to_builtins(rules.all_tools), rules.floor.hosted
            )
        case o.GetRules():
            return rules_for(supervisor, caller)
        case o.GetStoredRules():
            stored = await in_own_thread(lambda: stored_rules.find(request.digest, supervisor.settings.environ))
            if stored.digest != supervisor.in_force(caller).rules.digest:
                _require_operator(person, "read other rules than those that hold for them")
            return stored
        case o.GetLog():
            signing = supervisor.checkpoints
            if signing and request.sign and person.is_operator:
                await signing.sign()
            latest = msgspec.to_builtins(signing.latest) if signing and person.is_operator else None
            file = supervisor.log.file
            return o.DaemonLog(file.name if file else None, signing.key if signing else None, latest)
        case o.Reload():
            _require_operator(person, "reload the rules")
            return await supervisor.reload(caller.uid)
        case o.Follow():
            id = sandboxes.overseen(person, request.sandbox).id if request.sandbox else None

            def wanted(sandbox: str | None, uid: int) -> bool:
                return id in (None, sandbox) and (person.is_operator or (uid == caller.uid and sandbox is not None))

            with waiting(), supervisor.log.follow(wanted) as follower:
                await send(o.Followed([], 0))  # from here on, the caller misses nothing
                while True:
                    await send(await follower.next())
        case o.GetMetrics():
            _require_operator(person, "read the metrics")
            return o.Metrics(metrics.render(supervisor.log, list(map(_state, sandboxes.running()))))
    return m.Nothing()
