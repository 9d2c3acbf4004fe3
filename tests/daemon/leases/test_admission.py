"""Admission, budget, labels and a lease's states. None of them needs a sandbox."""

import pytest
from msgspec.structs import replace

from intentcage.daemon.leases import labels
from intentcage.daemon.leases.admission import Admission
from intentcage.daemon.leases.asking import Asking, By
from intentcage.daemon.leases.budget import Budget
from intentcage.daemon.leases.lease import Lease, State
from intentcage.policy.files.load import load
from intentcage.policy.intents import Refusal
from intentcage.policy.oversight import BudgetCaps
from intentcage.policy.places import IMAGINED
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import parse_intent

RULES = """version = 1
[sandbox]
agent_intents = ["edit"]
[intent.edit]
params.paths.within = ["**"]
write = ["{paths}"]
max_ttl = "10m"
[intent.peek]
read = ["/opt/secrets/**"]
labels = ["private"]
[intent.send]
connect = ["example.com"]
[intent.publish]
write = ["/opt/site/**"]
approval = true
[combination.leak]
labels = ["private", "way-out"]
"""


def admission(text=RULES, **keywords):
    return Admission(load(text.encode(), "r.toml"), IMAGINED, **keywords)


def check(words, kept=(), under=None, **asking):
    return (under or admission()).check(Asking(parse_intent(words), None, **asking), kept, with_command=False)


def refusing_rule(attempt):
    with pytest.raises(Refusal) as raised:
        attempt()
    return raised.value.rule


def test_an_agent_gets_only_the_intents_that_are_open_to_it():
    assert check("edit paths=a", by=By.AGENT).rights.intent == "edit"
    assert check("peek").rights.intent == "peek"
    assert refusing_rule(lambda: check("peek", by=By.AGENT)) == "sandbox.agent_intents"
    assert refusing_rule(lambda: check("edit paths=a", by=By.AGENT, only_declared=True)) == "sandbox.agent_intents"


def test_a_staged_sandbox_gets_no_lease_that_writes_the_host():
    assert check("publish") and check("edit paths=a", under=admission(staged=True))
    assert refusing_rule(lambda: check("publish", under=admission(staged=True))) == "intent.publish"


def test_a_rule_that_wants_a_yes_is_confirmed_only_with_one():
    admitted = check("publish")
    assert admission().questions(admitted, ()) == {"intent.publish": "its rule requires approval"}
    assert refusing_rule(lambda: admission().confirm(admitted, ())) == "intent.publish"
    admission().confirm(replace(admitted, approved=frozenset({"intent.publish"})), ())


def test_an_intent_whose_rule_changed_while_it_waited_is_refused():
    admitted = check("edit paths=a")
    admission(RULES + "# a comment").confirm(admitted, ())
    wider = admission(RULES.replace('["{paths}"]', '["{paths}", "b"]'))
    assert refusing_rule(lambda: wider.confirm(admitted, ())) == "intent.edit"


def test_new_rules_keep_a_lease_only_if_they_give_all_that_it_has():
    admitted = check("edit paths=a")
    assert admission(RULES.replace('"10m"', '"2m"')).regrant(admitted, ()).max_ttl == 120
    narrower = admission(RULES.replace('write = ["{paths}"]', 'read = ["{paths}"]'))
    assert refusing_rule(lambda: narrower.regrant(admitted, ())) == "intent.edit"


def test_a_label_that_is_kept_refuses_new_leases_and_rules_out_live_ones():
    peek, send = check("peek"), check("send")
    assert labels.kept_after_using([send.rights]) == {"untrusted"}
    kept = labels.kept_after_using([peek.rights])
    assert refusing_rule(lambda: check("send", kept)) == "combination.leak"
    assert labels.ruling_out(admission(), send, ()) is None
    assert labels.ruling_out(admission(), send, kept).startswith("combination.leak: it would bring private and way-out")
    assert labels.ruling_out(admission(), check("edit paths=a"), kept) is None


def test_a_misspelt_label_gets_a_suggestion():
    assert labels.named(["way-out"]) == {"way-out"}
    with pytest.raises(IntentcageError, match="Did you mean 'private'"):
        labels.named(["privat"])


def test_time_is_charged_for_each_live_lease():
    budget, caps = Budget(), BudgetCaps(time=100)
    assert budget.lasts(caps, 0) is None
    budget.granted("l1", 0)
    budget.granted("l2", 10)
    assert budget.lasts(caps, 20) == 35
    budget.stopped("l1", 20)
    assert budget.lasts(caps, 30) == 60
    budget.afford(caps, 30, seconds=60)
    assert refusing_rule(lambda: budget.afford(caps, 30, seconds=61)) == "budget.time"
    assert refusing_rule(lambda: budget.afford(caps, 90)) == "budget.time"
    assert budget.lasts(caps, 95) == 0


def test_leases_count_against_the_budget_after_their_end():
    budget, caps = Budget(), BudgetCaps(leases=2)
    budget.granted("l1", 0)
    budget.stopped("l1", 1)
    budget.afford(caps, 2, leases=1)
    assert refusing_rule(lambda: budget.afford(caps, 2, leases=2)) == "budget.leases"


def test_a_lease_takes_its_steps_in_order_and_never_grants_again():
    lease = Lease("l1", check("edit paths=a ttl=30s"), grant=None)
    assert not lease.granting
    lease.start(100)
    assert (lease.granting, lease.deadline) == (True, 130)
    with pytest.raises(RuntimeError, match="from STARTING to ENDING"):
        lease.stop()
    lease.put_in_place()
    lease.shorten(10)
    assert lease.deadline == 110
    lease.stop()
    lease.put_in_place()
    assert not lease.granting
    lease.finish()
    lease.abandon()
    assert lease.state is State.ENDED
