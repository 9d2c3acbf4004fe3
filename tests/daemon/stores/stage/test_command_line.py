"""intentcage run --stage, stages, diff, apply and discard."""

import json
import os
import subprocess

from tests.support import host, snapshot

EDIT = "-i", "edit paths=**", "--", "sh", "-ec"


def test_runs_add_up_in_the_workspaces_stage_until_it_is_applied_or_discarded(cli, ws):
    (ws / "src").mkdir()
    first = cli("run", "--stage", *EDIT, "echo 1 > src/a; exit 3")
    assert (first.returncode, first.stderr.split(".")[0]) == (3, "intentcage: 1 change staged")
    cli("run", "--stage", *EDIT, "cp src/a b; cp b c")
    assert cli("diff", "--names", cwd=ws / "src").stdout == "added    b\nadded    c\nadded    src/a\n"
    (listed,) = [
        each for each in map(json.loads, cli("stages", "--json").stdout.splitlines()) if str(ws) in each.values()
    ]
    assert listed["changes"] == 3 and listed["name"] in cli("stages").stdout
    assert cli("apply", "a", cwd=ws / "src").returncode == 0
    (ws / "b").write_text("host")
    refused = cli("apply", "--stage", listed["name"], "b", cwd="/")
    assert refused.returncode == 1 and "did not apply b: it was made on the host meanwhile" in refused.stderr
    assert "--force overwrites" in refused.stderr
    absent = cli("apply", "absent")
    assert absent.returncode == 1 and "--force" not in absent.stderr
    assert "discarded" in cli("discard").stderr
    assert host(ws, "ls; cat src/a b") == "b\nsrc\n1\nhost"
    again = cli("apply")
    assert (again.returncode, again.stderr) == (0, f"intentcage: nothing is staged for {ws}\n")
    unknown = cli("diff", "--stage", "unknown")
    assert unknown.returncode == 125 and unknown.stderr.startswith("intentcage: you have no stage unknown")


def test_a_sandbox_that_lasts_is_never_taken_for_a_staged_one(cli, top, ws):
    assert cli("run", "--sandbox", top.name, "--", "true").returncode == 0
    refused = cli("run", "--sandbox", top.name, "--stage", *EDIT, "touch a")
    assert (refused.returncode, "is not staged" in refused.stderr, os.listdir(ws)) == (125, True, [])
    cli("kill", top.name)


def test_another_daemon_can_read_a_stage_that_is_in_use_but_not_change_it(cli, staged):
    box = staged()
    box.run(["touch", "a"], intents=["edit paths=a"])
    assert cli("diff", "--names").stdout == "added    a\n"
    for verb in ("apply", "discard"):
        assert "a sandbox of another daemon is working" in cli(verb).stderr
    box.close()
    assert cli("apply").returncode == 0


def test_git_applies_a_raw_diff_to_the_same_end_as_apply(cli, stage_of, top, ws):
    host(
        ws,
        r"mkdir d; seq 20 > a; echo f > d/f; printf x > 'no end'; touch tool empty; echo l > l; printf 'a\r\n' > crlf",
    )
    host(top, "cp -a ws twin")
    stage = stage_of(
        r"""sed -i 's/^7$/seven/' a; mv d e; printf y > 'no end'; chmod +x tool; rm empty l; ln -s a l; touch new
        printf 'b\r\n\377\033\f\n' >> crlf; echo odd > "$(printf 'q"\\\n\377')" """
    )
    subprocess.run(["git", "apply"], input=cli("diff", "--raw", text=False).stdout, cwd=top / "twin", check=True)
    stage.apply()
    applied, patched = ({path: (s[0], s[3]) for path, s in snapshot(folder).items()} for folder in (ws, top / "twin"))
    assert applied == patched


def test_no_name_or_text_in_a_diff_can_forge_a_line_or_drive_a_terminal(cli, stage_of):
    stage = stage_of(
        r"""printf '\033[2Jx\r\377\342\200\256\ty\n' > "$(printf 'a\n+++ b\033[0m\377')"; printf 'a\0' > binary
        chmod 666 binary; mkdir -m 700 "$(printf 'd\033')" """
    )
    assert stage.diff().splitlines() == [
        r'diff --git "a/a\012+++ b\033[0m\377" "b/a\012+++ b\033[0m\377"',
        "new file mode 100644",
        "--- /dev/null",
        r'+++ "b/a\012+++ b\033[0m\377"' + "\t",
        "@@ -0,0 +1 @@",
        r"+\x1b[2Jx\x0d\xff\xe2\x80\xae" + "\ty",
        "# binary: nothing -> file 666",
        "diff --git a/binary b/binary",
        "new file mode 100644",
        "Binary files /dev/null and b/binary differ",
        r'# "d\033": nothing -> folder 700',
    ]
    assert cli("diff").stdout == stage.diff()
    assert cli("diff", "--names").stdout.splitlines()[::2] == [r"added    a\x0a+++ b\x1b[0m\xff", r"added    d\x1b/"]
