"""Several users of one daemon: what each may reach, operators, quotas, and sandboxes that last."""

import pytest

from intentcage.client import Client, IntentcageError, IntentRefused, wire
from intentcage.kernel.credentials import acting_as
from intentcage.protocol import messages as m
from intentcage.protocol import oversight as o
from tests.people import OPERATOR, OWNER, STRANGER, As
from tests.support import alive, eventually, ok, sh


def call(cage, request):
    return As(cage.uid, wire).drive(cage.inner._daemon.call(request, dict))


def test_a_caller_reaches_only_its_own_sandboxes_and_an_operator_stops_any_but_runs_nothing(service, ws):
    daemon = service()
    owner, stranger, operator = map(daemon.user, (OWNER, STRANGER, OPERATOR))
    box = owner.sandbox(ws)
    command, lease = box.spawn(["cat"]), box.declare("edit paths=a why=notes")
    using = [
        m.Spawn(box.id, ["true"]),
        m.Declare(box.id, m.Intent("build")),
        m.Renew(box.id, lease.id),
        m.Wait(box.id, command.id),
        m.Signal(box.id, command.id, 2),
        o.Label(box.id, ["private"]),
    ]
    stopping = [
        o.Freeze(box.id),
        o.Thaw(box.id),
        m.Revoke(box.id, lease.id),
        o.RevokeAll(box.id),
        m.CloseSandbox(box.id),
    ]
    for cage, requests in ((stranger, using + stopping), (operator, using)):
        for request in requests:
            with pytest.raises(IntentcageError, match="you have no sandbox"):
                call(cage, request)
    assert stranger.sandboxes() == []
    (state,) = operator.sandboxes()
    assert (state.uid, state.commands[0].argv, state.leases[0].intent.why) == (OWNER, ["cat"], "notes")
    for request in stopping:
        call(operator, request)
    assert command.wait().killed == f"user {OPERATOR} killed it"
    operated = daemon.records("sandbox.operated", by_uid=OPERATOR)
    assert [record["action"] for record in operated] == ["freeze", "thaw", "revoke", "revoke", "kill"]


def test_a_caller_uses_only_what_it_could_use_itself(service, top, ws):
    (closed := top / "closed").mkdir(0o700)
    (ws / "theirs").write_text("theirs")
    (ws / "theirs").chmod(0o600)
    daemon = service()
    with pytest.raises(IntentcageError, match="Permission denied"):
        daemon.user(OWNER).sandbox(closed)
    for uid, status in ((STRANGER, 1), (OWNER, 0)):
        assert daemon.user(uid).sandbox(ws).run(["touch", "a"], intents=["edit paths=a"]).exit_code == status
    assert daemon.user(OWNER).sandbox(ws).run(["cat", "theirs"]).stdout == b""
    assert (ws / "a").stat().st_uid == OWNER
    with acting_as(STRANGER, STRANGER, []), pytest.raises(IntentcageError, match="Permission denied"):
        Client.connect(daemon.socket)


def test_a_caller_follows_only_its_own_records_and_reads_no_metrics(service, ws):
    daemon = service()
    streams = {uid: As(uid, daemon.user(uid).follow()) for uid in (STRANGER, OPERATOR)}
    for stream in streams.values():
        assert stream.send(None).records == []
    daemon.user(OWNER).sandbox(ws)
    daemon.user(STRANGER).sandbox(ws)
    assert [stream.send(None).records[0]["uid"] for stream in streams.values()] == [STRANGER, OWNER]
    with pytest.raises(IntentcageError, match="only an operator"):
        daemon.user(STRANGER).metrics()
    assert daemon.user(OPERATOR).metrics()


def test_quotas_on_sandboxes_and_memory_are_for_each_user(service, ws):
    daemon = service(
        '[sandbox]\nmemory = "256MiB"\n[quota]\nsandboxes = 2\nmemory = "600MiB"\n[intent.big]\nmemory = "512MiB"'
    )
    owner = daemon.user(OWNER)
    racing = [daemon.pool.submit(owner.sandbox, ws) for _ in range(4)]
    assert sum("quota.sandboxes" in str(each.exception()) for each in racing) == 2
    first, second = (each.result() for each in racing if not each.exception())
    daemon.user(STRANGER).sandbox(ws)
    with pytest.raises(IntentRefused, match="quota.memory: .* 768 MiB"):
        first.declare("big")
    second.close()
    lease = first.declare("big")
    with pytest.raises(IntentcageError, match="quota.memory"):
        owner.sandbox(ws)
    lease.revoke()
    owner.sandbox(ws)


def test_a_user_over_its_quota_of_requests_can_still_stop_things(service, ws):
    daemon = service("[quota]\nrequests = 2")
    box = daemon.user(OWNER).sandbox(ws)
    lease = box.declare("build")
    with pytest.raises(IntentcageError, match="quota.requests"):
        for _ in range(200):
            lease.renew()
    assert lease.revoke().cause == "revoked"
    daemon.user(STRANGER).sandbox(ws)


def test_a_sandbox_ends_with_its_client_unless_it_has_a_name(service, top, ws):
    daemon = service()
    first = daemon.user(OWNER)
    plain, named = first.sandbox(ws), first.sandbox(ws, name="work")
    ok(named.run(sh("echo kept > /tmp/note")))
    first.close()
    assert [record["sandbox"] for record in daemon.records("sandbox.ended")] == [plain.id]
    second = daemon.user(OWNER)
    assert ok(second.attach("work").run(["cat", "/tmp/note"])) == "kept\n"
    assert second.sandbox(ws, name="work").id == named.id
    assert daemon.user(STRANGER).sandbox(ws, name="work").id != named.id
    for refused, cause in (
        (lambda: second.sandbox(top, name="work"), "has the workspace"),
        (lambda: second.attach("other"), "no sandbox named"),
        (lambda: second.sandbox(ws, name="a b"), "cannot name a sandbox"),
        (lambda: daemon.root.kill("work"), "several users"),
    ):
        with pytest.raises(IntentcageError, match=cause):
            refused()
    second.kill("work")
    assert second.sandboxes() == []


def test_callers_that_race_for_one_name_get_one_sandbox(service, ws):
    daemon = service()
    assert len({box.id for box in daemon.pool.map(lambda _: daemon.root.sandbox(ws, name="one"), range(4))}) == 1


def test_a_named_sandbox_expires_only_when_it_has_no_client_and_no_running_command(service, ws):
    daemon = service()
    attached, busy, idle = (daemon.root.sandbox(ws, name=name, idle=0.3) for name in ("attached", "busy", "idle"))
    running = busy.spawn(["cat"])
    busy.close()
    idle.close()
    assert eventually(lambda: daemon.records("sandbox.ended"))[0]["reason"] == "it was idle for 0.3s"
    assert [state.name for state in daemon.root.sandboxes()] == ["attached", "busy"]
    running.stdin.close()
    eventually(lambda: daemon.records("sandbox.ended", sandbox=busy.id))
    ok(attached.run(["true"]))


def test_a_daemon_that_stops_ends_named_sandboxes_and_waiting_requests(service, ws):
    daemon = service('[intent.ask]\nwrite = ["a"]\napproval = true')
    box = daemon.root.sandbox(ws, name="work")
    running = box.spawn(["cat"])
    asking = daemon.pool.submit(box.declare, "ask")
    daemon.root.requests(known=[])
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0
    assert isinstance(asking.exception(), IntentcageError)
    assert not alive(daemon.records("command.started", command=running.id)[0]["pid"])
