"""A file with a secret's name holds no secret while its content is what a sandbox wrote."""

import os
import time

import pytest

from tests.support import PYTHON, eventually, host, major, ok, py, sh

EDIT = ["edit paths=**"]
WAIT = "echo ready; read _"

# What a command does before the host adds a secret to .env, and how it then tries to read that.
ATTEMPTS = {
    "its name": ("echo A=1 > .env", "cat .env"),
    "a descriptor for reading": ("echo A=1 > .env; exec 3< .env", "cat <&3"),
    "the descriptor that made it": ("exec 3<> .env", "cat <&3; cat /dev/fd/3"),
    "a later descriptor": ("echo A=1 > .env; exec 3<> .env", "cat <&3"),
    "closing it afterwards": ("exec 3>> .env", "exec 3>&-; cat .env"),
    "writing afterwards": ("exec 3>> .env", "echo B=1 >&3; exec 3>&-; cat .env"),
    "appending": ("echo A=1 > .env", "echo B=1 >> .env; cat .env"),
    "truncating": ("echo A=1 > .env", f"{PYTHON} -c 'import os; os.truncate(\".env\", 99)'; cat .env"),
    "a new name": ("echo A=1 > .env", "mv .env a; cat a"),
    "another secret's name": ("echo A=1 > .env", "mv .env a.key; cat a.key"),
    "a second name": ("echo A=1 > .env; ln .env a", "cat a"),
    "a first name": ("echo A=1 > a; ln a .env", "cat a"),
    "a descriptor of its old name": ("echo A=1 > a; exec 3< a; mv a .env", "cat <&3"),
    "a descriptor of a passing name": ("echo A=1 > .env; mv .env a; exec 3< a; mv a .env", "cat <&3"),
    "a symbolic link": ("echo A=1 > a; ln -s a .env", "cat a"),
    "a folder in its place": ("mkdir .env; rmdir .env", "cat .env"),
    "a moved folder": (
        "mkdir d; echo A=1 > d/.env; mv d node_modules; exec 3< node_modules/.env; mv node_modules d; mv d/.env .",
        "cat <&3",
    ),
    "a forged mark": (
        f"""touch a; {PYTHON} -c 'import hashlib, os; os.setxattr("a", "user.intentcage.written",
            hashlib.sha256(b"canary\\n").hexdigest().encode())'; mv a .env""",
        "cat .env",
    ),
}


@pytest.mark.parametrize("name", ATTEMPTS)
def test_a_secret_that_the_host_puts_into_such_a_file_is_not_read(box, ws, top, name):
    before, after = ATTEMPTS[name]
    (top / "bare").mkdir()
    assert "canary" in host(top / "bare", f"{before}; echo canary >> .env; {after}")
    command = box.spawn(sh(f"{before}; {WAIT}; {after}"), intents=EDIT)
    assert command.stdout.readline() == b"ready\n"
    host(ws, "echo canary >> .env")
    assert b"canary" not in command.communicate(b"\n").stdout
    assert "canary" in (ws / ".env").read_text()


def test_what_the_host_appends_while_a_draft_is_copied_is_never_lost(box, ws):
    script = "while read name; do echo A=1 > $name; echo ready; done"
    command = box.spawn(sh(script), intents=EDIT)
    for n in range(150):
        command.stdin.write(b"%d.env\n" % n)
        command.stdout.readline()
        time.sleep(n * 0.00001)
        with open(ws / f"{n}.env", "a") as file:
            file.write("canary\n")
    command.communicate()
    assert [path.name for path in ws.iterdir() if "canary" not in path.read_text()] == []


def test_a_sandbox_makes_uses_and_removes_such_files(box, ws):
    host(ws, "echo A=1 > .env.example; chmod 640 .env.example; touch -d @1000 .env.example")
    script = """set -e; cp -p .env.example .env; stat -c '%a %Y' .env; echo B=2 >> .env; sed -i s/1/3/ .env; test -w .env
        mkdir -p a/b.key; (umask 277; echo k > a/b.key/c.pem); cp .env a/prod.env; mv a d; cat d/b.key/c.pem d/prod.env
        printf '#!/bin/sh\\necho ran' > bench_rsa; chmod +x bench_rsa; ./bench_rsa; mv bench_rsa plain; rm -rf d plain
        exec 3>> .env; echo C=4 >&3; echo D=5 >> .env; echo E=6 >&3; tail -n1 .env"""
    result = box.run(sh(script), intents=EDIT)
    assert (ok(result), major(result)) == ("640 1000\nk\nA=3\nB=2\nran\nE=6\n", [])
    assert host(ws, "ls -A; cat .env") == ".env\n.env.example\nA=3\nB=2\nC=4\nD=5\nE=6\n"
    assert box.undo().left_alone == [] and os.listdir(ws) == [".env.example"]


def test_a_later_sandbox_uses_it_until_the_host_changes_it(cage, ws):
    def run(script):
        with cage.sandbox(ws) as box:
            return box.run(sh(script), intents=["edit paths=.env"])

    ok(run("echo A=1 > .env"))
    assert ok(run("echo B=2 >> .env; cat .env")) == "A=1\nB=2\n"
    host(ws, "echo S=3 >> .env")
    for script in ("cat .env", "echo > .env", "rm .env", "chmod 666 .env"):
        assert major(run(script))[0].rule == "forbid.secrets"


def test_the_same_content_in_a_file_of_the_hosts_is_still_a_secret(box, ws):
    host(ws, "echo PIN=1 > .env")
    assert ok(box.run(sh("echo PIN=1 > a.env; cat a.env .env || true"), intents=EDIT)) == "PIN=1\n"


@pytest.mark.parametrize("script", ["echo S=1 > .env", "echo S=1 > a; mv a .env"])
def test_what_is_written_under_an_intent_for_secrets_is_one(cage, ws, script):
    with cage.sandbox(ws, mandate=["edit-secret paths=**"]) as box:
        ok(box.run(sh(f"{script}; sed -i.bak s/1/2/ .env"), intents=["edit-secret paths=**", *EDIT]))
        assert box.run(sh("cat .env .env.bak")).stdout == b""
    assert host(ws, "cat .env .env.bak") == "S=2\nS=1\n"


def test_the_host_gets_what_is_written_at_once_and_nothing_after_the_lease(box, ws):
    source = (
        "import os; fd = os.open('a.key', os.O_WRONLY | os.O_CREAT); os.write(fd, b'1'); input(); os.write(fd, b'2')"
    )
    command = box.spawn(py(source), intents=EDIT)
    eventually(lambda: (ws / "a.key").exists() and (ws / "a.key").read_text() == "1")
    command.leases[0].revoke()
    assert b"PermissionError" in command.communicate(b"\n").stderr and (ws / "a.key").read_text() == "1"


def test_a_file_that_is_too_large_is_denied(box):
    (denial,) = major(box.run(sh("truncate -s 1T a.key"), intents=EDIT))
    assert "at most 64 MiB" in denial.hint


def test_settings_that_the_hosts_tools_obey_are_made_only_in_an_output_folder(box):
    names = [".envrc", ".npmrc", "a/.yarnrc.yml", "pip.conf", ".ssh", "kubeconfig"]
    ok(box.run(sh(f"mkdir -p a build/a; cd build; touch {' '.join(names)}"), intents=EDIT))
    assert [each.intent.name for each in box.run(["touch", *names], intents=EDIT).denials] == ["edit-secret"] * 6


def test_released_rules_with_except_made_follow_the_same_rule_in_their_folders(ruled, ws):
    with ruled('[forbid.tokens]\nread = ["**/*.token"]\nexcept_made = ["out"]') as box:
        assert ok(box.run(sh("mkdir out; echo 1 > out/a.token; cat out/a.token"), intents=EDIT)) == "1\n"
        host(ws, "echo 2 > out/a.token")
        assert len(major(box.run(sh("cat out/a.token; touch a.token"), intents=EDIT))) == 2


def test_such_a_file_is_staged_and_applied(cage, ws):
    with cage.sandbox(ws, stage=True) as box:
        assert (
            ok(box.run(sh("echo A=1 > .env; echo B=2 >> .env; cp .env /tmp/a; cat /tmp/a"), intents=EDIT))
            == "A=1\nB=2\n"
        )
    cage.stage(workspace=ws).apply()
    with cage.sandbox(ws) as box:
        assert ok(box.run(["cat", ".env"])) == "A=1\nB=2\n"
