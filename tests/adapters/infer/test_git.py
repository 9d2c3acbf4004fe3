"""git's subcommands."""

import pytest

from tests.support import GIT, host, ok

CONFIG = """[remote "origin"]
\turl = git@example.com:team/r.git
[remote "near"]
\turl = mirror.git
"""
REPOSITORY = {
    ".git/config": CONFIG,
    ".git/modules/had/HEAD": "",
    ".gitmodules": '[submodule "had"]\npath = lib/had\nurl = https://example.org/had\n[submodule "new"]\npath = lib/new\nurl = ../new\n',
    ".gitattributes": "*.bin filter=lfs diff=lfs\n",
    "mirror.git/HEAD": "",
    "fix.patch": "--- a/a.txt\n+++ b/a.txt\n",
    "a.txt": "",
}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        *((f"git {verb}", "COMMIT **") for verb in ("switch b", "merge b", "rebase b", "stash", "stash pop", "co b")),
        ("git cherry-pick b", "COMMIT **"),
        ("git stash push -m why a.txt; git stash -- a.txt; git restore a.txt", "COMMIT a.txt"),
        ("git switch -c b; git branch --unset-upstream; git config --unset a.b; git stash drop", "COMMIT"),
        ("git config --get a.b c; git submodule status; git lfs ls-files; git worktree list; git", ""),
        ("git status", ""),
        ("git config --global user.name me", ""),
        ("git apply fix.patch", "a.txt"),
        ("git push near", "COMMIT mirror.git"),
        ("git remote update", "COMMIT PULL"),
        ("git worktree add -b b trees/b", "COMMIT trees/b"),
        ("git submodule update --init lib/had", "COMMIT lib/had"),
        ("git submodule update --init", "COMMIT lib/had lib/new PULL"),
        ("git submodule update --remote lib/had", "COMMIT lib/had example.org:443"),
        ("git submodule add ../other lib/other", "COMMIT lib/other .gitmodules"),
        ("git lfs track '*.psd'", "COMMIT .gitattributes **/*.psd"),
        ("git lfs checkout", "COMMIT **/*.bin"),
        ("git lfs pull", "COMMIT **/*.bin example.com:443"),
    ],
)
def test_a_subcommand_gets_what_it_changes(needs, put, command, expected):
    put(REPOSITORY)
    assert needs(command) == set(expected.split())


def test_in_a_subfolder_of_a_repository_a_pull_is_optional(needs):
    assert needs("git commit -m x; git fetch") == {"COMMIT", "PULL?"}


def test_a_hook_formats_a_file_under_a_lease_on_use(ws, put, box):
    host(ws, f"{GIT} init -q")
    put({"a.txt": "old\n", ".git/hooks/pre-commit": "#!/bin/sh\nsed -i s/old/new/ *.txt && git add *.txt\n"})
    result = box.run(["sh", "-c", f"git add . && {GIT} commit -qm first && git show HEAD:a.txt"], infer=True)
    assert (ok(result), result.unforeseen) == ("new\n", ["a.txt"])


def test_a_remote_is_read_as_git_reads_it(needs, put):
    put(
        {
            ".git/config": '[remote "origin"] url = "https://a.example/"x.git ; the first\n[Remote.Other]\nURL = git://b.example # c\n'
        }
    )
    assert needs("git fetch origin") == {"COMMIT", "PULL"}
    assert needs("git fetch other") == {"COMMIT", "b.example:9418"}


@pytest.mark.parametrize(
    ("line", "intents"),
    [
        ("gh pr list; gh -R a/b issue view https://github.com/a/b/issues/1", "github"),
        ("gh pr create --title list --body 'see https://example.com'; gh pr view", "github-write"),
        ("gh api user; gh api -X GET search/issues -f q=a; gh api graphql -f query='{ viewer { login } }'", "github"),
        ("gh api repos/a/b/issues -f title=a", "github-write"),
        ("gh api graphql -f query='mutation { addStar }'", "github-write"),
        ("gh --version; gh pr create --help; gh my-alias", ""),
    ],
)
def test_gh_gets_the_intent_for_what_it_does_at_the_forge(inferred, line, intents):
    assert inferred(line) == intents
