"""intentcage rules learn, from real runs and their logs."""

import socket
import tomllib

import pytest

from tests.support import GIT, host, py, sh, snapshot

WORK = f"""set -e
mkdir -p reports/2026 out/many; echo > reports/2026/q3.md; echo > reports/run-$(date +%s%N).log
sed -i s/a/b/ a.txt; rm old-report1.txt
for name in a b c d e f; do echo > out/many/$name.csv; done
scratch=$(mktemp -d ./tmp.XXXXXXXX); echo > $scratch/x; rm -r $scratch
python3 -c 'import module'
cat .env || true; true > .git/hooks/pre-commit || true
{GIT} add a.txt; {GIT} commit -qm a
"""


def proposed(done, name="learnt"):
    return tomllib.loads(done.stdout)["intent"][name]


def test_a_run_gives_a_narrow_intent_under_which_it_passes_and_changes_no_file(cli, top, ws):
    host(ws, f"{GIT} init -q; echo a > a.txt; echo > module.py; echo > old-report1.txt; echo SECRET > .env")
    before = snapshot(ws)
    done = cli("rules", "learn", "--name", "job", "--", *sh(WORK))
    assert done.returncode == 0 and "a second run, under this intent alone, passed" in done.stderr, done.stderr
    assert snapshot(ws) == before and "learn-" not in cli("stages").stdout
    wanted = [
        "a.txt",
        "old-report1.txt",
        "out/many/*.csv",
        "reports/2026/q3.md",
        "reports/run-*.log",
        "tmp.*/**",
        "{git}/**",
    ]
    assert proposed(done, "job")["write"] == wanted and "read" not in proposed(done, "job")
    assert "SECRET" not in done.stderr and "forbid.secrets covers it: read .env" in done.stderr
    assert "forbid.git-hooks covers it: write .git/hooks/pre-commit" in done.stderr
    (top / "job.toml").write_text(done.stdout)
    assert [cli("rules", *verb, top / "job.toml").returncode for verb in (["test"], ["check", "--strict"])] == [0, 0]
    assert cli("run", "--rules", top / "job.toml", "-i", "job", "--", *sh(WORK)).returncode == 0
    assert (ws / "a.txt").read_text() == "b\n"


def test_a_run_reaches_hosts_and_other_trees_only_when_told_to(cli, top, ws):
    host(top, "mkdir data; echo > data/a; echo > data/b")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        port = server.getsockname()[1]
        work = sh(
            f"cat {top}/data/a; python3 -c \"import socket; socket.create_connection(('host.internal', {port}))\""
        )
        done = cli("rules", "learn", "--", *work)
        assert (
            (done.returncode, done.stdout) == (1, "")
            and "with --read" in done.stderr
            and "with --connect" in done.stderr
        )
        with pytest.raises(BlockingIOError):
            server.accept()
        done = cli("rules", "learn", "--read", top / "data", "--connect", "host.internal:*", "--", *work)
        server.accept()[0].close()
        with pytest.raises(BlockingIOError):  # it ran once
            server.accept()
    assert (proposed(done)["read"], proposed(done)["connect"]) == ([f"{top}/data/a"], [f"host.internal:{port}"])


def test_under_the_teams_rules_it_prints_tables_to_append_and_learns_programs(cli, ws):
    text = 'version = 1\nextends = "default"\n[sandbox]\nwithout = ["programs"]\n[forbid.x]\nwrite = ["kept"]\n'
    (ws / "rules.toml").write_text(text)
    done = cli(
        "rules", "learn", "--rules", "rules.toml", "--", *sh("/usr/bin/touch kept rules.toml; /usr/bin/touch 'a *,{b}'")
    )
    assert done.returncode == 0, done.stderr
    assert (proposed(done)["write"], proposed(done)["exec"]) == ([r"a \*\,\{b}"], ["/usr/bin/touch"])
    (ws / "rules.toml").write_text(text + done.stdout)
    assert cli("rules", "test", "rules.toml").returncode == 0


def test_a_proposal_that_a_second_run_outgrows_is_not_called_good(cli):
    done = cli(
        "rules",
        "learn",
        "--",
        *py("import random, string; open(''.join(random.sample(string.ascii_lowercase, 12)), 'w')"),
    )
    assert done.returncode == 1 and "a second run, under this intent alone, exited with 1" in done.stderr


def test_a_log_gives_what_was_used_and_denied_but_nothing_that_a_forbid_covers(cli, ws, log):
    host(ws, "echo > .env")
    intents = ["-i", "edit paths=src/**", "-i", "read-secret paths=.env"]
    cli("run", "--log", log, *intents, "--", *sh("mkdir src; echo > src/a; cat .env; true > b; true > .mcp.json"))
    done = cli("rules", "learn", log, "--name", "x")
    assert proposed(done, "x")["write"] == ["b", "src/a"] and "read" not in proposed(done, "x")
    assert "may need more" in done.stderr and "forbid.host-runs covers it: write .mcp.json" in done.stderr
    assert "already" in cli("rules", "learn", "--name", "read-secret", log).stderr
