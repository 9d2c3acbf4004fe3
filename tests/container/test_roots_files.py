"""The user who stands in for root cannot write root's files, as in a checkout by a CI job."""

from tests.container.runc import OWNER
from tests.support import NOBODY

WRITE = "intentcage run -i 'edit paths={0}' -- sh -c 'echo new > {0}' || echo $?"


def test_a_lease_in_roots_checkout_is_refused_with_a_remedy_that_works(contained, ws):
    remedy = f"chown -R {NOBODY}:{NOBODY} /work"
    done = contained(f"{WRITE.format('a')}; ls; {remedy}; {WRITE.format('a')}; cat a", owner=0)
    assert done.stdout == "125\nnew\n" and "Permission denied" not in done.stderr
    assert f"who cannot write /work. Set INTENTCAGE_USER to its owner or, if that is root, run: {remedy}" in done.stderr


def test_one_file_of_roots_is_named_and_the_others_are_written(contained, ws):
    done = contained(
        f"mkdir src; echo old > roots; chown {OWNER} src; {WRITE.format('roots')}; {WRITE.format('src/a')}"
    )
    assert (done.stdout, (ws / "roots").read_text(), (ws / "src/a").read_text()) == ("125\n", "old\n", "new\n")
    assert "no lease can write /work/roots" in done.stderr and "who cannot write /work/roots" in done.stderr


def test_a_toolchain_in_roots_home_is_named(contained):
    script = """
import os
from intentcage.client import Client
os.mkdir("/root/tools")
with Client.embedded() as cage:
    for mode in (0o700, 0o755):
        os.chmod("/root", mode)
        with cage.sandbox(".", show=["/root/tools"]) as box:
            print(box.run(["ls", "/root/tools"]).exit_code, sum("chmod o+rX /root" in each for each in box.warnings))
"""
    assert contained(f"python3 - <<'END'{script}END").stdout == "2 1\n0 0\n"
