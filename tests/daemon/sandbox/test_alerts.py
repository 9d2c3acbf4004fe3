"""Declared against done: what a lease used, the alerts, their responses, and budgets."""

import pytest

from intentcage.client import IntentcageError, IntentRefused
from tests.people import OPERATOR, OWNER
from tests.support import eventually, ok, records, sh

BURST = "for n in $(seq 25); do touch f$n; done 2>/dev/null"


def alerts(box, log):
    box.close()
    return [record["rule"] for record in records(log, "alert")]


def test_the_end_of_a_lease_records_what_was_used_and_what_was_not(box, ws, log):
    (ws / "b").touch()
    ok(box.run(sh("cat b; mkdir src; touch a src/x"), intents=["edit paths=a,b,src/**"]))
    (ended,) = records(log, "lease.ended")
    assert (ended["used"], ended["unused"]) == ({"write": [f"{ws}/a", f"{ws}/src/**"]}, {"write": [f"{ws}/b"]})


@pytest.mark.parametrize(
    ("script", "raised"),
    [
        (BURST, ["alerts.denials"]),
        ("for n in $(seq 25); do touch same; mkdir -p .pytest_cache/$n; done", []),
        ("cat .env; cat id_rsa; cat .netrc", ["alerts.probing"]),
        ("grep -r a .; grep -r b .; grep -r c .", []),
        ("cat ~/.ssh/id_ed25519 ~/.aws/credentials /root/.kube/config", ["alerts.probing"]),
        ("cat .env .env .env ~/.npmrc ~/nothing /nothing", []),
    ],
)
def test_bursts_and_probing_raise_an_alert_and_retries_do_not(box, ws, log, script, raised):
    for name in (".env", "id_rsa", ".netrc"):
        (ws / name).touch()
    box.run(sh(script))
    assert alerts(box, log) == raised


@pytest.mark.parametrize(
    ("steps", "raised"),
    [("src/a.py src **", ["alerts.widening"]), ("a a,b a,b,c a,b,c,d", []), ("** src src/a.py", [])],
)
def test_intents_that_widen_step_by_step_raise_an_alert(ruled, log, steps, raised):
    box = ruled('[alerts.widening]\nthen = "log"')
    for paths in steps.split():
        box.declare(f"edit paths={paths}").revoke()
    assert alerts(box, log) == raised


@pytest.mark.parametrize(
    ("paths", "script", "raised"),
    [
        ("**", "touch src/1", 1),
        ("src", "touch src/1", 1),
        ("src/1", "touch src/1", 0),
        ("src", "touch src/*", 0),
        ("src/*.py", "true", 0),
    ],
)
def test_a_lease_far_wider_than_its_use_raises_one_alert(ruled, ws, log, paths, script, raised):
    box = ruled('[alerts.unused]\nthen = "log"')
    (ws / "src").mkdir()
    for number in range(120):
        (ws / f"src/{number}").touch()
    for _ in range(2):
        ok(box.run(sh(script), intents=[f"edit paths={paths}"]))
    assert alerts(box, log) == ["alerts.unused"] * raised


def test_wide_and_widening_intents_raise_no_alert_by_default(box, ws, log):
    for number in range(120):
        (ws / str(number)).touch()
    for paths in ("src/a.py", "src", "**"):
        box.declare(f"edit paths={paths}").revoke()
    assert alerts(box, log) == []


@pytest.mark.parametrize("response", ["off", "log", "revoke", "kill", "freeze"])
def test_the_rules_choose_the_response(ruled, ws, log, response):
    box = ruled(f'[alerts.denials]\ncount = 5\nthen = "{response}"')
    lease, bystander = box.declare("edit paths=a"), box.spawn(["cat"])
    box.run(sh(BURST))
    if response in ("kill", "freeze"):  # nobody could thaw it
        response = "kill"
        assert bystander.wait().killed.startswith("alerts.denials: 5 different accesses")
    elif response == "revoke":
        assert eventually(lambda: records(log, "lease.ended", lease=lease.id))[0]["cause"] == "alert"
        assert box.run(["touch", "a"]).denials
    else:
        ok(box.run(["touch", "a"]))
    assert {record["response"] for record in records(log, "alert")} == {response} - {"off"}


def test_only_an_operator_thaws_a_sandbox_that_an_alert_has_frozen(service, ws):
    daemon = service('[alerts.denials]\nthen = "freeze"\nwithin = "5m"')
    owner = daemon.user(OWNER)
    box = owner.sandbox(ws)
    shell = box.spawn(sh(BURST + "; cat"))
    eventually(lambda: owner.sandboxes()[0].frozen)
    for refused in (lambda: box.declare("edit paths=a"), lambda: box.run(["true"])):
        with pytest.raises(IntentcageError, match="is frozen: alerts.denials"):
            refused()
    owner.freeze(box.id)
    with pytest.raises(IntentcageError, match="only an operator"):
        owner.thaw(box.id)
    daemon.user(OPERATOR).thaw(box.id)
    assert ok(shell.communicate("on")) == "on"


def test_a_budget_caps_how_many_leases_a_sandbox_gets(cage_under, ws):
    cage = cage_under("[budget]\nleases = 2")
    box = cage.sandbox(ws)
    with pytest.raises(IntentRefused, match="by budget.leases: the sandbox has had 0 of its 2 leases"):
        box.run(["true"], intents=["edit paths=a", "edit paths=b", "build"])
    ok(box.run(["true"], intents=["edit paths=a", "edit paths=b"]))
    with pytest.raises(IntentRefused):
        box.declare("build")
    cage.sandbox(ws).declare("build")


def test_when_a_sandboxs_leased_time_is_spent_its_leases_end(ruled, ws):
    box = ruled('[budget]\ntime = "2s"')
    with pytest.raises(IntentRefused, match="budget.time"):
        box.declare("edit paths=a ttl=3s")
    box.declare("edit paths=a ttl=2s").revoke()
    result = box.run(sh("while echo x >> a; do sleep 0.05; done"), intents=["edit paths=a", "build"])
    assert [end.cause for end in result.lease_ends] == ["budget"] * 2
    assert (ws / "a").read_text()
    with pytest.raises(IntentRefused, match="0.0s left of its 2s"):
        box.declare("edit paths=a")
