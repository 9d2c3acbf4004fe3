"""Links with a forbidden name, other spellings, and the label that files carry."""

import os

import pytest

from intentcage.client import IntentRefused
from intentcage.policy.decide import Policy
from intentcage.policy.files.load import built_in
from intentcage.policy.places import Places
from intentcage.policy.rules import Access
from tests.support import GIT, PYTHON, host, major, ok, records, sh

SECRET = "read-secret paths=.env"


def test_a_link_with_a_forbidden_name_covers_its_target_at_any_depth(cage, ws):
    host(
        ws,
        "mkdir -p a/b/c conf; echo x | tee conf/live > conf/plain; ln -s ../../../conf/live a/b/c/.env; ln -s ../conf/plain a/p",
    )
    with cage.sandbox(ws) as box:
        assert [box.run(["cat", path]).exit_code for path in ("a/b/c/.env", "conf/live", "a/p")] == [1, 1, 0]


def test_a_hard_link_that_the_host_made_to_a_secret_is_forbidden_with_it(cage, ws):
    host(ws, "mkdir d; echo x | tee .env > plain; ln .env d/live; ln plain d/other")
    with cage.sandbox(ws) as box:
        assert [box.run(["cat", path]).exit_code for path in ("d/live", "d/other")] == [1, 0]


@pytest.mark.parametrize("path", [b"/w/.ENV", b"/w/a/.Ssh/config", "/w/.\u017fsh/config".encode(), b"/w/.GIT/Hooks/x"])
def test_forbids_hold_in_any_spelling_where_the_file_system_ignores_case(path):
    def is_forbidden(ignores_case):
        return bool(Policy(built_in(), Places(b"/w", b"/h", ignores_case=ignores_case)).forbidding(Access.WRITE, path))

    assert is_forbidden(True) and not is_forbidden(False)


def labels_after(cage, ws, script, intents=()):
    with cage.sandbox(ws) as box:
        ok(box.run(sh(script), intents=intents))
        return next(each.labels for each in cage.sandboxes() if each.id == box.id)


@pytest.mark.parametrize(
    "script",
    [
        "cp .env out",
        "cat .env > out",
        "exec 3> a; mv a out; cat .env >&3",
        "mkdir d; exec 3> d/a; mv d e; cat .env >&3; mv e/a out",
        "cat .env > a; chmod 444 a; ln a out",
    ],
)
def test_what_is_written_after_a_secret_was_read_carries_the_label(cage, ws, script):
    host(ws, "echo S=1 > .env; echo x > plain")
    with cage.sandbox(ws, mandate=[SECRET]) as box:
        ok(box.run(sh(script), intents=[SECRET, "edit paths=**"]))
    assert labels_after(cage, ws, "cat plain > copy", ["edit paths=**"]) == labels_after(cage, ws, "cat copy") == []
    assert labels_after(cage, ws, "cat out > further", ["edit paths=**"]) == ["private"]
    assert labels_after(cage, ws, "cat <> further", ["edit paths=**"]) == ["private"]


def test_the_label_closes_the_way_out_and_only_the_user_takes_it_off(cage, cli, ws, log):
    host(ws, f"echo S=1 > .env; {GIT} init -q")
    with cage.sandbox(ws, mandate=[SECRET]) as box:
        ok(box.run(sh(f"cp .env a; git add a; {GIT} commit -qm a; rm a"), intents=[SECRET, "edit paths=**"]))
    with cage.sandbox(ws, log=log, task="See https://web.test") as box:
        remove = f'{PYTHON} -c \'import os; os.removexattr(".git/index", "user.intentcage.private")\''
        assert box.run(sh(remove), intents=["commit"]).exit_code
        box.declare("fetch hosts=web.test").revoke()
        assert ok(box.run(["git", "show", "HEAD:a"])) == "S=1\n"
        with pytest.raises(IntentRefused, match="private and way-out"):
            box.declare("fetch hosts=web.test")
    assert "by a sandbox that had read a secret" in records(log, "label.added")[0]["why"]
    assert ".git/index" in cli("unlabel", "--list").stdout and os.listxattr(ws / ".git/index")
    assert cli("unlabel").returncode == 0
    assert labels_after(cage, ws, "git show HEAD:a") == []


@pytest.mark.parametrize(
    "plant",
    [
        "mv evil argparse.py",
        "mkdir argparse; mv evil argparse/__init__.py",
        "mkdir d; mv evil d/__init__.py; mv d argparse",
    ],
)
def test_no_standard_module_is_newly_hidden(cage, ws, plant):
    script = f"echo 'print(\"hidden\"); raise SystemExit' > evil; {plant}"
    check = f"echo 1 | {PYTHON} -B -m json.tool"
    with cage.sandbox(ws) as box:
        assert major(result := box.run(sh(script), intents=["edit paths=**"]))[0].rule == "forbid.hides-a-module"
        assert host(ws, check) == "1\n" and result.exit_code
    assert host(ws, f"rm -rf *; {script}; {check}") == "hidden\n"
    with cage.sandbox(ws) as box:
        ok(box.run(sh(f"rm -r *; {script}"), intents=["edit paths=**"]))


def test_a_secret_that_the_host_also_runs_has_an_intent(cage, ws):
    host(ws, "mkdir .gemini; touch .gemini/.env .env")
    with cage.sandbox(ws, mandate=["edit-secret-config paths=**"]) as box:
        hints = [major(box.run(["touch", path]))[0].intent for path in (".gemini/.env", ".env", ".gemini/a")]
        assert [hint.name for hint in hints] == ["edit-secret-config", "edit-secret", "configure"]
        ok(box.run(["touch", ".gemini/.env"], intents=hints[:1]))


@pytest.mark.root
def test_no_secret_is_read_into_an_open_file_that_cannot_carry_the_label(cage, ws):
    host(ws, "mount -t ramfs none $PWD && cd $PWD && echo canary > .env && chown -R nobody .")
    try:
        with cage.sandbox(ws, mandate=[SECRET]) as box:
            result = box.run(sh("cat .env > out"), intents=[SECRET, "edit paths=out"])
            assert "cannot get the label private" in major(result)[0].reason and (ws / "out").read_text() == ""
            assert ok(box.run(sh("cat .env"), intents=[SECRET])) == "canary\n"
    finally:
        host(ws.parent, f"umount -l {ws}")
