"""A small bench/scale: sandboxes, commands and leases that have ended leave nothing in a daemon."""

from intentcage.client import Client
from tests import census, support
from tests.support import ok


def test_a_daemon_and_a_live_sandbox_hold_no_more_after_many_commands_and_leases(top, ws, state):
    def held_after(rounds):
        for n in rounds:
            ok(box.run(["touch", str(n)], intents=[f"edit paths={n}"]))
            box.declare(f"edit paths=other-{n}").revoke()
            with cage.sandbox(ws) as brief:
                brief.spawn(["sleep", "100"], intents=[f"edit paths={n}"])
        support.eventually(lambda: list(census.names(census.family(daemon.pid)).values()).count("intentcage-brok") == 2)
        return census.at_rest(held, 0.5)

    def is_no_other_tests(mount):
        """Those that run beside this one mount disks on the host, where the daemon sees them."""
        return "/intentcage-test-" not in mount or top.name in mount or state.name in mount

    def held():
        """Not threads, since idle ones linger for a while."""
        processes, descriptors, _, mounts = census.held(census.family(daemon.pid), is_no_other_tests)
        return processes, descriptors, mounts, census.cgroups(daemon.pid)

    with support.daemon(top / "socket", "--log", top / "log") as daemon:
        with Client.connect(top / "socket") as cage, cage.sandbox(ws) as box:
            before = held_after(range(2))
            after = held_after(range(2, 40))
            assert all(now <= then for now, then in zip(after, before, strict=True)), (before, after)
            box.spawn(["sleep", "100"], intents=["edit paths=live"])
            assert all(now > then for now, then in zip(held(), after, strict=True))
