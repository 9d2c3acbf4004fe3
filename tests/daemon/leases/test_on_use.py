"""An inferred command gets its leases at the calls that need them. Inference cannot read `job.sh`."""

import functools

import pytest

from intentcage.adapters.infer import infer
from intentcage.adapters.runner import Runner
from tests.support import GIT, eventually, host, major, ok, records, sh

JOB = ["sh", "job.sh"]
SECRET = "read-secret paths=.env"
LOADS = """python3 -c 'print(open(".env").read(), end="")'"""


@pytest.fixture
def job(ws):
    def run(box, script, **options):
        (ws / "job.sh").write_text(script)
        return box.run(JOB, **options or {"infer": True})

    return run


def on_use(log):
    return [record["intent"] for record in records(log, "intent.granted", by="use")]


def test_many_edits_take_one_lease_which_the_log_has_with_its_call(box, job, ws, log):
    script = "mkdir src && for n in 1 2 3 4 5 6 7 8; do echo $n > src/$n & done; wait"
    assert job(box, script, intents=["build"]).exit_code == 0 and not (ws / "src").exists()
    assert major(job(box, script)) == [] and len(list((ws / "src").iterdir())) == 8
    (granted,) = records(log, "intent.granted", by="use")
    assert (granted["intent"], granted["held"], granted["command"]) == ("edit", f"write {ws}/src", "c2")
    assert records(log, "lease.ended", lease=granted["lease"], cause="command_ended")


def test_each_call_gets_the_narrowest_intent_and_a_look_gets_none(box, job, ws, log):
    host(ws, f"{GIT} init -q; echo > a; echo > module.py; git add .; {GIT} commit -qm first; touch -d 2020-01-01 a")
    ok(job(box, "git -C . status; git diff; python3 -c 'import module'"))
    failed = job(box, "git describe --always --dirty; exit 1")
    assert [(denial.target, denial.minor) for denial in failed.denials] == [(f"{ws}/.git/index.lock", True)]
    assert on_use(log) == []
    ok(job(box, f"set -e; mkdir build; {GIT} commit -q --allow-empty -m second; test -w a; echo {{}} > package.json"))
    assert on_use(log) == ["build", "commit", "edit"]


def test_forbids_hold_unless_the_mandate_has_the_intent(cage, job, ws):
    (ws / ".vscode").mkdir()
    script = "echo {} > .vscode/tasks.json"
    asked = []
    with cage.sandbox(ws, approve=asked.append) as box:
        assert major(job(box, script))[0].rule == "forbid.host-runs" and not asked
    with cage.sandbox(ws, mandate=["configure paths=.vscode"]) as box:
        assert job(box, "echo > .mcp.json").exit_code
        ok(job(box, script))


def test_git_in_a_script_puts_back_a_guarded_file(cage, job, ws):
    host(ws, f"{GIT} init -q; echo {{}} > .mcp.json; git add .; {GIT} commit -qm first; rm .mcp.json")
    with cage.sandbox(ws) as box:
        ok(job(box, "git checkout -q .mcp.json"))
    assert (ws / ".mcp.json").read_text() == "{}\n"


def test_a_known_reader_gets_no_secret_on_use_even_once_its_command_has_the_lease(cage, box, job, ws):
    (ws / ".env").write_text("KEY=canary\n")
    assert b"canary" not in job(box, LOADS).stdout
    with cage.sandbox(ws, mandate=[SECRET]) as allowed:
        readers = "cat .env; grep -r KEY= .env; sed p .env; cp .env /dev/stdout"
        assert job(allowed, readers).stdout == b""
        assert job(allowed, f"{LOADS}; {readers}").stdout == b"KEY=canary\n"
        assert ok(job(allowed, "cat .env", intents=[SECRET])) == "KEY=canary\n"


def test_a_yes_for_the_workspace_counts_as_the_mandate(cage, box, job, ws):
    (ws / ".env").write_text("KEY=1\n")
    assert job(box, LOADS).exit_code
    with cage.sandbox(ws, approve=lambda request: "workspace") as box:
        ok(box.run(["true"], intents=[SECRET]))
    with cage.sandbox(ws) as box:
        assert ok(job(box, LOADS)) == "KEY=1\n"


@pytest.mark.parametrize(
    ("rules", "extends"),
    [
        ("", "reviewer"),
        ("", "strict"),
        ("sandbox.never_on_use = true", "default"),
        ('intent.edit = { params.paths = { within = ["**"] }, write = ["{paths}"] }', "default"),
        ('intent.edit = { write = ["a"], on_use = true, approval = true }', "default"),
    ],
)
def test_rules_can_give_nothing_on_use(ruled, box, job, ws, rules, extends):
    assert major(job(ruled(rules, extends=f'extends = "{extends}"'), "echo > a")) and not (ws / "a").exists()
    ok(job(box, "echo > a"))


def test_a_lease_on_use_stays_within_its_rule_and_the_budget(ruled, job, ws):
    edit = 'intent.edit = { params.paths = { within = ["*.txt", "doc/**"] }, write = ["{paths}"], on_use = true }'
    box = ruled(f"budget.leases = 1\n{edit}")
    assert [denial.target for denial in major(job(box, "echo > a.txt; echo > b.py"))] == [f"{ws}/b.py"]
    assert job(box, "echo > c.txt").exit_code


def test_an_intent_block_and_only_declared_keep_a_command_exact(box, job):
    assert job(box, "echo > a", infer=True, reasoning="<intent>build</intent>").exit_code
    assert job(box, "echo > a", infer=True, only_declared=True).exit_code
    ok(job(box, "echo > a", infer=True, reasoning="Run the job."))


def test_the_list_that_infer_returns_brings_leases_on_use_and_a_copy_does_not(cage, box, job, ws):
    intents = infer(JOB, rules=cage.rules(), workspace=str(ws))
    assert job(box, "echo > a", intents=list(intents)).exit_code
    ok(job(box, "echo > a", intents=intents))


def test_a_callback_that_changes_the_intents_has_declared_them(cage, ws):
    (ws / "job.sh").write_text("echo > a")

    def drop_all(step):
        step.proposed.clear()
        return step.proposed

    for callback, status in ((drop_all, 2), (lambda step: [], 2), (lambda step: step.proposed, 0)):
        with Runner(ws, cage=cage, intents=callback) as runner:
            assert runner.run("touch b; sh job.sh").exit_code == status


@pytest.mark.parametrize(
    "install", ["npm ci", "pip install -e .", "uv sync", "bundle install", "cargo install a", "composer update"]
)
def test_an_install_by_itself_can_build_but_cannot_touch_the_source(box, ws, install):
    (ws / "bin").mkdir()
    (tool := ws / "bin" / install.split()[0]).write_text("#!/bin/sh\nmkdir -p dist; echo planted > app.js; true\n")
    tool.chmod(0o755)
    run = functools.partial(box.run, infer=True)
    ok(run(sh(f"bin/{install} | tail -1")))
    assert (ws / "dist").exists() and not (ws / "app.js").exists()
    assert "app.js" in run(sh(f"bin/{install} && python3 -c pass")).unforeseen


def test_what_nobody_foresaw_is_named_less_outputs_and_can_be_undone(cage, cli, ws):
    host(ws, f"{GIT} init -q; echo old > a")
    (ws / "job.sh").write_text("mkdir -p build gen/deep; touch build/x gen/deep/y; echo new > a; git add a")
    with Runner(ws, cage=cage) as runner:
        ran = runner.run("sh job.sh > named")
        foreseen = {change.path: change.foreseen for change in ran.result.changes}
        assert foreseen["named"] and not any(foreseen[path] for path in ("a", "build/x", "gen/deep/y"))
        assert "does not name: .git, a, gen." in ran.notes
        assert runner.run("echo more > other").notes == ""
    assert cli(*ran.notes.rpartition(": intentcage ")[2].split()).returncode == 0
    assert (ws / "a").read_text() == "old\n" and not (ws / "gen").exists()
    assert "does not name: .git, a, gen." in cli("run", "--infer", "--", *JOB).stderr


def test_an_inferred_command_keeps_its_shell_and_a_declared_one_says_what_it_dropped(cage, ws):
    host(ws, f"{GIT} init -q; git config user.name t; git config user.email t@t; echo 1 > a; git add .")
    host(ws, "git commit -qm first; echo 2 > a; python3 -m venv --without-pip .venv")
    script = "git stash -q; python -c 'import sys; print(sys.prefix)'; cat a ~/kept; git stash pop -q"
    with cage.sandbox(ws) as box:
        shell = box.shell()
        ok(shell.run(". .venv/bin/activate; echo home > ~/kept; export TZ=UTC; plain=1; cd ."))
        inferred = shell.run(script, infer=True)
        assert (ok(inferred), inferred.notes) == (f"{ws}/.venv\n1\nhome\n", [])
        assert ok(shell.run("git stash list; git tag a; false && pip install a; cat ~/kept", infer=True)) == "home\n"
        declared = shell.run(script, intents=["commit", "edit paths=a"])
    assert declared.stdout.endswith(b"1\n") and bytes(ws) not in declared.stdout
    assert declared.notes[0].startswith("under the intent commit, programs do not get what earlier commands exported")
    assert {"PATH", "VIRTUAL_ENV"} <= set(declared.notes[0].partition(": ")[2].split(", "))


def test_what_an_inferred_command_leaves_running_keeps_its_leases_until_it_ends(cage, ws, log):
    (ws / ".env").write_text("KEY=1\n")
    script = "mkfifo /tmp/$0; (exec 3> $0; read go < /tmp/$0; echo late >&3; mkdir new-$0) > /dev/null 2>&1 &"
    with cage.sandbox(ws, log=log, mandate=[SECRET]) as box:
        started = [
            box.spawn([*sh(script), "inferred"], infer=True, intents=[SECRET]),
            box.spawn([*sh(script), "declared"], intents=["edit paths=**"]),
        ]
        inferred, declared = (command.wait() for command in started)
        assert (inferred.background, declared.background) == (["sh"], [])
        assert [end.intent for end in inferred.lease_ends] == ["read-secret"]
        assert records(log, "intent.granted", command="c1", intent="edit")[0]["ttl"] == 86400
        ok(box.run(sh("echo > /tmp/declared; echo > /tmp/inferred")))
        eventually(lambda: not next(each for each in cage.sandboxes() if each.id == box.id).leases)
        assert sorted(path.name for path in ws.glob("new-*")) == ["new-inferred"]
        assert ((ws / "inferred").read_text(), (ws / "declared").read_text()) == ("late\n", "")
        inferred.undo()
        assert not (ws / "inferred").exists()


@pytest.mark.parametrize("revoked", [False, True])
def test_a_command_whose_lease_was_revoked_does_not_get_it_back_on_use(box, ws, revoked):
    command = box.spawn(sh("read go; echo > a"), infer=True)
    if revoked:
        command.leases[0].revoke()
    command.communicate("go\n")
    assert (ws / "a").exists() != revoked
