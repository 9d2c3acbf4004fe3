"""What an operator sees of a build."""

from intentcage.cli.agent import summary
from intentcage.cli.log.report.fates import fates
from tests.support import ok, records, sh

BUILD = "mkdir build; for i in $(seq 300); do echo > build/$i.o; done; echo > src.c; touch no; touch no; mkdir .ruff_cache; true"


def test_a_build_takes_a_line_for_each_command_lease_and_denial(cage, ws, log, cli):
    with cage.sandbox(ws, log=log) as box:
        ok(box.run(sh(BUILD), intents=["edit paths=src.c,build/**"]))
    lines = [line[37:].replace(f"{ws}/", "") for line in cli("log", log).stdout.splitlines()]
    assert [line.split()[0] for line in lines] == ["start", "grant", "run", "deny", "exit"]
    assert "; at built-in:default:" in lines[1] and " write no [floor]" in lines[3]
    assert lines[4].endswith("status 0, 2 denials; made src.c, build/ (199 made) and 102 more")
    assert "write .ruff_cache (minor)" in cli("log", log, "--calls").stdout.replace(f"{ws}/", "")
    assert len(cli("log", log, "--json").stdout.splitlines()) == len(records(log)) > 100
    assert "2 denied" in cli("log", "summary", log).stdout


def test_changes_and_an_agents_summary_put_source_first(cli, ws, box):
    assert cli("run", "-i", "edit paths=src.c,build/**", "--", *sh(BUILD)).returncode == 0
    assert cli("changes").stdout.splitlines()[1:] == ["  made     src.c", "  in       build/ (301 made)"]
    for script in ("mkdir -p a/b dist; touch a/b/c dist/1 dist/2 dist/3", "mv a d", "rm -r d; echo >> src.c"):
        ok(box.run(sh(script), intents=["edit paths=**"]))
    assert list(summary.changes(box.changes(), [], ""))[:2] == ["changed src.c.", "outputs: dist/ (4 made)."]


def test_what_was_made_in_a_folder_goes_with_it():
    assert fates([{"/w/a": "made", "/w/a/b": "made", "/w/ab": "made"}, {"/w/a": "removed"}]) == {"/w/ab": "made"}


def test_a_burst_of_denials_is_cut_short_and_hides_no_other(cli, ws, log):
    (ws / ".env").write_text("A=1\n")
    cli("run", "--log", log, "--", "sh", "-c", "seq 200 | xargs touch; cat .env")
    denials = [line for line in cli("log", log).stdout.splitlines() if " deny " in line]
    assert len(denials) == 22 and "--calls shows" in denials[20] and ".env" in denials[21]
    assert len(cli("log", log, "--verdict", "deny").stdout.splitlines()) == 201
