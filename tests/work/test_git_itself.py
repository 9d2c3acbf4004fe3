"""What git does unasked: its probes of the file system, its maintenance, and the filter of Git LFS."""

import os

import pytest

from tests.support import GIT, NEW_GIT, host, major, ok, sh, snapshot

ALL = ["commit", "edit paths=**"]
MODULES = "configure paths=.gitmodules"
COMMIT = f"{GIT} commit -q --allow-empty -m next"
MAKINGS = f"""git init -q; git -C old init -q; git -C old.git init -q --bare; git -C module init -q
    git init -q new; git init -q new; git init -q --bare new.git; git init -q --separate-git-dir apart.git apart
    git clone -q old clone; git clone -q --bare old clone.git; git init -q node_modules/package
    {GIT} submodule -q add "$PWD/old" added; git worktree add -q linked; git -C linked init -q"""


@pytest.fixture(params=["the system's git", "the newest git"])
def run(request, cage_under, ws, monkeypatch):
    """Runs a script in a new sandbox, with the git that the host has too."""
    env = {}
    if request.param == "the newest git":
        env["GIT_EXEC_PATH"] = str(NEW_GIT.resolve().parent / "libexec/git-core")
        env["GIT_TEMPLATE_DIR"] = str(NEW_GIT.resolve().parent / "share/git-core/templates")
        monkeypatch.setenv("PATH", f"{NEW_GIT.resolve()}:{os.environ['PATH']}")
    cage = cage_under(f'[sandbox]\nread = ["{NEW_GIT.resolve().parent}"]')

    def run(script, intents=()):
        with cage.sandbox(ws, mandate=[MODULES]) as box:
            return box.run(sh(f"set -e; PATH={os.environ['PATH']}; {script}"), intents=intents, env=env)

    return run


def test_gits_probes_find_what_they_find_outside(run, top, ws):
    (top / "bare").mkdir()
    settings = (
        r"find . -name config | sort | xargs grep -i 'filemode\|symlinks\|ignorecase'; find . -name config -perm /111"
    )
    for folder in (top / "bare", ws):
        host(folder, f"git init -q; {COMMIT}; git init -q old; (cd old; {COMMIT}); git init -q --bare old.git")
        host(folder, f'{GIT} submodule -q add "$PWD/old" module')
    host(top / "bare", MAKINGS)
    result = run(MAKINGS, [*ALL, MODULES])
    assert (ok(result), major(result)) == ("", [])
    assert host(ws, settings) == host(top / "bare", settings)


def test_no_other_mode_of_a_config_and_no_other_program_passes_as_a_probe(box, ws):
    host(ws, "git init -q; cp /bin/chmod git")
    for script in ("chmod u+x .git/config", "./git o+w .git/config", "./git u+x,o+w .git/config"):
        assert major(box.run(sh(script), intents=ALL))
    assert major(box.run(sh("./git u+x .git/config")))
    ok(box.run(sh("./git u+x .git/config"), intents=ALL))


def test_maintenance_is_left_to_the_host_or_finishes_with_its_command(run, ws):
    packs = f"for n in 1 2 3; do {COMMIT.replace(' commit', ' -c maintenance.auto=false commit')}; git repack -q; done"
    host(ws, f"git init -q; git config gc.autoPackLimit 1; git config maintenance.strategy gc; {packs}")
    state = "ls .git/objects/pack/*.pack | wc -l; find .git -name '*.lock' -o -name gc.pid -o -name gc.log"
    assert (major(run(COMMIT, ["commit"])), host(ws, state)) == ([], "3\n")
    host(ws, "git config maintenance.auto true")
    assert (major(run(COMMIT, ["commit"])), host(ws, state)) == ([], "1\n")


def test_looking_at_files_of_lfs_needs_no_lease_and_storing_them_does(run, ws):
    host(ws, "git init -q; git lfs install --local; git lfs track '*.bin'; seq 1000 | tee same.bin > other.bin")
    host(ws, f"git add .; {COMMIT}; seq 1000 | tr 1 2 > other.bin; touch -d 2020-01-01 *.bin; rm -r .git/lfs/tmp")
    looks = "git status -s; git -C . -c a.b=c diff --name-only; git diff | grep -c oid; git describe --always --dirty=+"
    before = snapshot(ws)
    result = run(looks)
    assert (major(result), snapshot(ws)) == ([], before)
    assert major(run("git hash-object other.bin"))
    assert ok(result) == host(ws, looks)
    ok(run(f"echo more >> other.bin; git status -s; git add .; {COMMIT}", ALL))
    host(ws, "git lfs fsck")


@pytest.mark.parametrize("hash", ["sha1", "sha256"])
def test_files_count_as_committed_with_reftable(cage_under, ws, monkeypatch, hash):
    monkeypatch.setenv("PATH", f"{NEW_GIT.resolve()}:{os.environ['PATH']}")
    host(ws, f"git init -q --ref-format=reftable --object-format={hash}; mkdir .vscode; echo A=1 > .env.test")
    host(ws, f"for n in 1 2; do echo $n > .vscode/tasks.json; git add .; {COMMIT}; done; echo B=1 > .env")
    host(ws, "echo '*.made' > .gitignore; touch a.made; git add -f a.made")
    with cage_under(f'[sandbox]\nread = ["{NEW_GIT.resolve().parent}"]').sandbox(ws) as box:
        assert ok(box.run(["cat", ".env.test"])) == "A=1\n"
        assert major(box.run(["cat", ".env"])) and major(box.run(["touch", "a.made"], intents=["build"]))
        ok(box.run(["touch", "b.made"], intents=["build"]))
        ok(box.run([NEW_GIT.resolve() / "git", "switch", "-q", "--detach", "HEAD~"], intents=ALL))
    assert (ws / ".vscode/tasks.json").read_text() == "1\n"
