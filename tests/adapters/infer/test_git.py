"""git's subcommands, and the hooks that they start."""

import pytest

from intentcage.adapters.infer import infer
from tests.support import GIT, host, ok

CONFIG = """[remote "origin"]
\turl = git@example.com:team/r.git
[remote "near"]
\turl = mirror.git
[alias]
\tsave = "!touch saved && git commit"
\tlast = log -1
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
FORMATS = "#!/bin/sh\nfiles=$(git diff --cached --name-only | grep '[.]go$')\ngofmt -w $files\ngit add $files\n"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        *((f"git {verb}", "COMMIT **") for verb in ("switch b", "merge b", "rebase b", "stash", "stash pop", "co b")),
        ("git cherry-pick b", "COMMIT **"),
        ("git stash push -m why a.txt; git stash -- a.txt; git restore a.txt", "COMMIT a.txt"),
        ("git switch -c b; git branch --unset-upstream; git config --unset a.b; git stash drop", "COMMIT"),
        ("git config --get a.b c; git last; git submodule status; git lfs ls-files; git worktree list; git", ""),
        ("git status", "COMMIT"),
        ("git config --global user.name me", ""),
        ("git save", "COMMIT saved"),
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


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({".git/hooks/pre-commit": FORMATS}, "**/*.go"),
        ({".git/hooks/pre-commit.sample": FORMATS, ".pre-commit-config.yaml": ""}, ""),
        ({".git/hooks/pre-commit": "# not executable\ntouch no"}, ""),
        ({".git/hooks/pre-commit": "#!/bin/sh\nflake8 . && git diff --check"}, ""),
        ({".git/hooks/commit-msg": '#!/bin/sh\necho Signed >> "$1"'}, ""),
        ({".git/hooks/pre-commit": "#!/bin/sh\nexec mystery"}, "**"),
        ({".git/hooks/pre-commit": "#!/bin/bash\nARGS=(hook-impl --hook-type=pre-commit)"}, "BUILD **"),
        ({".git/config": "[core]\n\thooksPath = hooks\n", "hooks/pre-commit": FORMATS}, "**/*.go"),
        ({".git/config": "[core]\n\thooksPath = .husky/_\n", ".husky/pre-commit": "lint-staged"}, "**"),
    ],
)
def test_a_commit_gets_what_its_hooks_may_change(needs, put, files, expected):
    put({".git/HEAD": ""} | files)
    assert needs("git commit -m x") == {"COMMIT", *expected.split()}
    assert needs("git commit -nm x; git add .") == {"COMMIT"}


def test_in_a_subfolder_of_a_repository_a_pull_is_optional_and_shipped_hooks_count(needs, put):
    assert needs("git commit -m x; git fetch") == {"COMMIT", "PULL?"}
    put({".pre-commit-config.yaml": ""})
    assert needs("git commit -m x") == {"COMMIT", "**"}


def test_a_hook_formats_a_file_under_what_was_inferred(rules, ws, put, box):
    host(ws, f"{GIT} init -q")
    put({"a.txt": "old\n", ".git/hooks/pre-commit": "#!/bin/sh\nsed -i s/old/new/ *.txt && git add *.txt\n"})
    script = f"git add . && {GIT} commit -qm first && git show HEAD:a.txt"
    intents = infer(script, rules=rules, workspace=str(ws))
    assert list(map(str, intents)) == ["commit", "edit paths=a.txt"]
    assert ok(box.run(["sh", "-c", script], intents=intents)) == "new\n"
