"""intentcage run, as a person or a script uses it."""

import hashlib
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from intentcage.cli import report
from tests.support import GIT, INTENTCAGE, ROOT, alive, eventually, host, program, records


def test_a_denial_is_one_line_with_the_intent_to_ask_for(cli, ws):
    denied = cli("run", "--", "sh", "-c", "echo hi > notes.txt")
    assert (denied.returncode, denied.stdout) == (2, "")
    assert denied.stderr.splitlines()[1:] == [
        "intentcage: denied write notes.txt: no lease covers it. To ask: -i 'edit paths=notes.txt'"
    ]
    allowed = cli("run", "-i", "edit paths=notes.txt,src/** ttl=30s", "--", "sh", "-c", "echo hi > notes.txt")
    assert (allowed.returncode, allowed.stderr, (ws / "notes.txt").read_text()) == (0, "", "hi\n")


def test_denials_that_programs_shrug_off_do_not_bury_the_one_that_matters(cli, ws, log):
    host(ws, f"touch module.py; {GIT} init -q .; git add .; sleep 0.01; touch module.py")
    assert cli("run", "--log", log, "--", "sh", "-c", "mkdir .pytest_cache 2>&-; git status").stderr == ""
    assert {os.path.basename(record["target"]) for record in records(log, "call")} == {".pytest_cache", "index.lock"}
    told = cli("run", "--", "sh", "-c", "mkdir .pytest_cache 2>&-; git status; touch a 2>&-").stderr
    assert told.count("\n") == 1 and "denied write a:" in told
    assert cli("run", "--", "git", "add", ".").stderr.endswith("To ask: -i commit\n")
    assert (
        cli("run", "--", "sh", "-c", "touch $(seq 50) 2>&-")
        .stderr.splitlines()[-1]
        .startswith("intentcage: and 42 more")
    )


@pytest.mark.parametrize(
    ("words", "status", "told"),
    [
        (["--", "sh", "-c", "exit 7"], 7, ""),
        (["sh", "-c", "kill -TERM $$"], 143, ""),
        (["--timeout", "0.2s", "--", "sleep", "60"], 124, "timeout"),
        (["--", "absent"], 127, "cannot run absent"),
        (["--", "/etc/passwd"], 126, "Permission denied"),
        (["-i", "edti paths=a", "--", "true"], 125, "Did you mean 'edit'?"),
        (["-i", "edit path=a", "--", "true"], 125, "Did you mean 'paths'?"),
        (["-i", "edit", "--", "true"], 125, "needs paths="),
        (["-i", "edit 'paths=a", "--", "true"], 125, "no closing quotation"),
        (["-i", "edit a.txt", "--", "true"], 125, "not NAME=VALUE"),
        (
            ["-i", "edit paths=a ttl=9h", "--", "true"],
            125,
            "refused by intent.edit: ttl=9h is beyond its max_ttl of 1h",
        ),
        (["-i", "edit paths=/etc/passwd", "--", "true"], 125, "not within the workspace"),
        (["-i", "edit paths=../a", "--", "true"], 125, "`..`"),
        (["-i", "fetch hosts=https://example.com/a", "--", "true"], 125, "is a URL"),
        (["-i", "descriptor fd=9", "--", "true"], 125, "not an open descriptor"),
        (["--workspace", "absent", "--", "true"], 125, "No such file"),
        (["--workspace", "/etc/passwd", "--", "true"], 125, "Not a directory"),
        (["--rules", "absent.toml", "--", "true"], 125, "cannot read the rules absent.toml"),
        (["--log", "absent/log", "--", "true"], 125, "cannot open the log"),
        (["--timeout", "soon", "--", "true"], 125, "not a duration"),
        (["--env", "=x", "--", "true"], 125, "environment variable"),
        (["--unknown", "--", "true"], 125, "--unknown"),
        ([], 125, "no command"),
    ],
)
def test_the_status_and_one_line_say_what_happened(cli, words, status, told):
    done = cli("run", *words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", bool(told))
    assert told in done.stderr


def test_a_broken_rules_file_is_named_with_its_line_and_key(cli, ws):
    (ws / "rules.toml").write_text('version = 1\n\n[intent.x]\nwirte = ["a"]\n')
    for words in (["run", "--rules", "rules.toml", "--", "true"], ["daemon", "--rules", "rules.toml", "--socket", "s"]):
        done = cli(*words)
        assert (done.returncode, done.stderr) == (
            125,
            "intentcage: rules.toml:4: intent.x.wirte: unknown key. Did you mean 'write'?\n",
        )


def test_streams_have_no_size_limit(cli):
    data = os.urandom(1 << 20) * 80
    done = cli("run", "--", "tee", "/dev/stderr", input=data, text=False)
    assert hashlib.sha256(done.stdout).digest() == hashlib.sha256(done.stderr).digest() == hashlib.sha256(data).digest()


def test_output_and_errors_that_share_a_file_keep_their_order(cli):
    done = cli("run", "--", "sh", "-c", "for n in $(seq 200); do echo $n; echo $n >&2; done", stderr=subprocess.STDOUT)
    assert done.stdout.split() == [str(n // 2) for n in range(2, 402)]


def test_a_closed_or_full_output_is_felt(cli):
    reading, writing = os.pipe()
    os.close(reading)
    assert cli("run", "--", "yes", stdout=writing).returncode == 141
    os.close(writing)
    with open("/dev/full", "w") as full:
        assert "No space left" in cli("run", "--", "echo", stdout=full).stderr


def test_only_named_variables_are_passed_on(cli):
    done = cli(
        "run",
        "--env",
        "A",
        "--env",
        "B=b=c",
        "--env",
        "UNSET",
        "--",
        "sh",
        "-c",
        "echo $A $B $C ${UNSET-unset}",
        env={"A": "a", "C": "c"},
    )
    assert done.stdout == "a b=c unset\n"


def test_arguments_arrive_as_they_were_given(cli):
    words = ["--", "-i", "\udcff", "\\x41", "", "a\nb"]
    assert cli("run", "--", "printf", "%s|", *words, text=False).stdout == os.fsencode("|".join(words) + "|")


def test_a_shells_descriptor_can_be_leased(ws, top):
    run = " ".join(INTENTCAGE)
    host(ws, f"echo first > ../out; {run} run -i 'descriptor fd=3 ttl=5s' -- sh -c 'echo second >&3' 3>>../out")
    assert (top / "out").read_text() == "first\nsecond\n"


def test_the_end_of_a_lease_is_told(cli, ws):
    (ws / "out").write_bytes(bytes(8))
    done = cli("run", "-i", "edit paths=out ttl=2s", "--", *program("hold", "mapped", "out"))
    assert done.returncode == 137
    assert re.sub("[0-9a-f]{12}", "ID", done.stderr).splitlines() == [
        "intentcage: the lease for edit reached its deadline while the command ran.",
        "intentcage: killed python3: it had mapped a leased file.",
        "intentcage: it was cut off after changing 1 path. To put that back: intentcage undo --command ID/c1",
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
@pytest.mark.root
def test_a_signal_reaches_the_command_and_nothing_outlives_run(ws, log, number):
    script = "trap 'exit 9' TERM INT; echo; while :; do sleep 0.05; done"
    with subprocess.Popen(
        ["env", "--default-signal", *INTENTCAGE, "run", "--log", log, "--", "sh", "-c", script],
        cwd=ws,
        stdout=subprocess.PIPE,
        stdin=subprocess.DEVNULL,
    ) as run:
        run.stdout.readline()
        run.send_signal(number)
        assert run.wait() == (-9 if number == signal.SIGKILL else 9)
    eventually(lambda: records(log, "sandbox.ended"))
    assert not alive(records(log, "command.started")[0]["pid"])


def test_a_daemon_that_does_not_answer_is_an_error_and_never_a_reason_to_embed(cli, top):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(top / "stale"))
    for name in ("stale", "absent"):
        done = cli("run", "--", "echo", "ran", env={"INTENTCAGE_SOCKET": str(top / name)})
        assert (done.returncode, done.stdout) == (125, "") and "does not answer" in done.stderr


def test_a_second_daemon_does_not_take_the_socket_of_the_first(cli, served, log):
    assert "already listening" in cli("daemon", "--socket", served, "--log", log).stderr
    assert cli("run", "--", "true").returncode == 0


def test_the_embedded_daemon_imports_nothing_from_the_workspace(cli, ws):
    for name in ("trio", "msgspec", "json"):
        (ws / f"{name}.py").write_text("raise SystemExit('imported')")
    assert cli("run", "--", "true", env={"INTENTCAGE_SOCKET": ""}).returncode == 0


@pytest.mark.parametrize(
    ("lacking", "told"),
    [
        ("landlock_create_ruleset", "cannot use Landlock"),
        ("pidfd_getfd", "cannot use pidfd_getfd"),
        ("mount_setattr", "cannot use the mount calls"),
        ("listener", "already has a seccomp listener"),
        ("libseccomp", "apt-get install libseccomp2"),
        ("cgroups", "no cgroup hierarchy"),
    ],
)
@pytest.mark.root
def test_a_missing_feature_is_named(ws, lacking, told):
    command = [
        "unshare",
        "-m",
        sys.executable,
        ROOT / "tests/programs/without.py",
        lacking,
        *INTENTCAGE,
        "run",
        "--",
        "echo",
        "ran",
    ]
    done = subprocess.run(command, cwd=ws, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert told in done.stderr


def test_a_hint_without_its_advice_keeps_a_name_that_looks_like_advice(box):
    result = box.run(["touch", "a To ask: b"])
    assert list(report.lines(result, advise=False)) == ["denied write a To ask: b: no lease covers it."]
