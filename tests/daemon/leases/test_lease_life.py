"""Granting, overlapping, renewing and using up leases."""

import subprocess
import sys
import time

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from intentcage.client import Intent, IntentcageError, IntentRefused, LeaseEnded
from intentcage.kernel import clock
from tests.support import eventually, major, ok, py, records, sh

PUPPET = """
import os, sys
for line in sys.stdin:
    verb, word = line.split()
    try:
        print(os.open(word, os.O_WRONLY | os.O_CREAT) if verb == "open" else os.write(int(word), b"x"), flush=True)
    except OSError:
        print(-1, flush=True)
"""
FILES = st.sampled_from("abc")


def writes(box, name="a"):
    return box.run(sh(f"echo x >> {name}")).exit_code == 0


def test_a_lease_for_the_sandbox_grants_to_every_command_until_it_is_revoked(box):
    assert not writes(box)
    with box.declare(Intent("edit", paths=["a"])) as lease:
        assert writes(box)
        assert not writes(box, "b")
    assert not writes(box)
    assert lease.revoke().cause == "revoked"


def test_a_lease_can_be_given_to_a_running_command_and_to_no_other(box, ws):
    shell = box.spawn(sh("read x; echo hi > a"))
    box.declare("edit paths=a", command=shell)
    assert not writes(box)
    ok(shell.communicate(b"\n"))
    assert (ws / "a").read_text() == "hi\n"
    with pytest.raises(IntentcageError, match=r"has ended|have ended"):
        box.declare("edit paths=a", command=shell)


def test_a_lease_lasts_for_the_ttl_of_its_kind(box, log):
    box.declare("edit paths=a")
    box.run(["true"], intents=["edit paths=a", "edit paths=a ttl=7s"])
    assert [record["ttl"] for record in records(log, "intent.granted")] == [300, 3600, 7]


def test_renew_counts_from_now_and_never_passes_max_ttl(ruled, log):
    box = ruled('[intent.short]\nwrite = ["a"]\nttl = "2s"\nmax_ttl = "1m"')
    lease = box.declare("short")
    lease.renew(30)
    time.sleep(2.1)
    assert writes(box)
    with pytest.raises(IntentRefused, match="max_ttl") as refused:
        lease.renew(59)
    assert refused.value.rule == "intent.short"
    assert writes(box)
    lease.renew(0.01)
    eventually(lambda: records(log, "lease.ended", cause="deadline"))
    assert not writes(box)
    with pytest.raises(LeaseEnded):
        lease.renew(1)


def test_uses_counts_opens_and_lets_the_last_one_be_finished(box, ws):
    result = box.run(sh("echo 1 >> a; echo 2 >> a; echo 3 >> a; rm a"), intents=["edit paths=a uses=2"])
    assert (ws / "a").read_text() == "1\n2\n"
    assert "no uses left" in major(result)[0].hint
    ok(box.run(["sed", "-i", "s/1/one/", "a"], intents=["edit paths=a uses=1"]))
    assert (ws / "a").read_text() == "one\n2\n"


def test_an_open_that_fails_is_no_use(box, ws):
    ok(
        box.run(
            py("import os\ntry: os.open('a', os.O_WRONLY)\nexcept FileNotFoundError: open('a', 'w')"),
            intents=["edit paths=a uses=1"],
        )
    )
    assert (ws / "a").exists()


def test_a_refused_intent_starts_nothing_and_leaves_no_lease(box, ws, log):
    with pytest.raises(IntentRefused):
        box.run(sh("echo > a"), intents=["edit paths=a", "edit paths=/etc/passwd"])
    assert not (ws / "a").exists()
    assert not records(log, "intent.granted") and not records(log, "command.started")


@pytest.mark.root
def test_deadlines_are_on_the_clock_that_counts_suspend():
    """In a time namespace that clock alone is set forward, as a suspend does."""
    source = "from intentcage.kernel import clock; import os; t = clock.timer(); print(clock.now(), open(f'/proc/self/fdinfo/{t}').read())"
    words = subprocess.check_output(["unshare", "--time", "--boottime", "100000", sys.executable, "-c", source]).split()
    assert float(words[0]) > clock.now() + 99000
    assert int(words[words.index(b"clockid:") + 1]) == time.CLOCK_BOOTTIME


def test_the_life_of_leases_on_a_real_sandbox_follows_a_model(cage, ws):
    class Life(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.box = cage.sandbox(ws)
            self.puppets = [self.box.spawn(py(PUPPET)) for _ in range(2)]
            self.leases, self.held, self.minutes = [], [], 0

        def teardown(self):
            self.box.close()

        def tell(self, who, line):
            self.puppets[who].stdin.write(line.encode() + b"\n")
            return int(self.puppets[who].stdout.readline())

        def unique_ttl(self, long):
            """Whole minutes apart, so that the order of deadlines does not depend on how fast this runs."""
            self.minutes += 1
            return 60 * (59 - self.minutes if long else self.minutes)

        @rule(
            files=st.sets(FILES, min_size=1),
            who=st.sampled_from([0, 1, None]),
            uses=st.sampled_from([None, 1, 2]),
            long=st.booleans(),
        )
        def declare(self, files, who, uses, long):
            ttl = self.unique_ttl(long)
            real = self.box.declare(
                Intent("edit", paths=sorted(files), uses=uses, ttl=ttl), None if who is None else self.puppets[who]
            )
            self.leases.append({"real": real, "files": files, "who": who, "left": uses or 99, "ttl": ttl, "live": True})

        @rule(who=st.integers(0, 1), file=FILES)
        def open(self, who, file):
            covering = [
                x for x in self.leases if x["live"] and x["left"] and file in x["files"] and x["who"] in (None, who)
            ]
            fd = self.tell(who, f"open {file}")
            assert (fd >= 0) == bool(covering)
            if covering:
                charged = max(covering, key=lambda lease: lease["ttl"])
                charged["left"] -= 1
                self.held.append((who, fd, charged))

        @precondition(lambda self: self.leases)
        @rule(data=st.data(), long=st.booleans())
        def renew(self, data, long):
            lease = data.draw(st.sampled_from(self.leases))
            with pytest.raises(IntentRefused if lease["live"] else LeaseEnded):
                lease["real"].renew(3601)
            if lease["live"]:
                lease["ttl"] = self.unique_ttl(long)
                lease["real"].renew(lease["ttl"])
            self.check()

        @precondition(lambda self: self.leases)
        @rule(data=st.data(), expire=st.booleans())
        def end(self, data, expire):
            lease = data.draw(st.sampled_from(self.leases))
            if expire and lease["live"]:
                lease["real"].renew(0.001)
                time.sleep(0.002)
                assert lease["real"].revoke().cause == "deadline"
            lease["real"].revoke()
            lease["live"] = False
            self.check()

        def check(self):
            for who, fd, lease in self.held:
                assert (self.tell(who, f"write {fd}") == 1) == lease["live"]

    run_state_machine_as_test(Life, settings=settings(max_examples=40, stateful_step_count=25))
