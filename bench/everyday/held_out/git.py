"""Held out: git."""

from bench.everyday.cases import Project, case
from bench.everyday.servers import GIT

TREE = "edit paths=**"
_FILES = {"README.md": "# Tool\n", "lib/core.js": "exports.size = 1;\n", "lib/old.js": "exports.old = true;\n"}

HISTORY = Project(
    "history",
    "git",
    files=_FILES,
    setup="""git switch -qc fixes; echo fix > fix.txt; git add -A; git commit -qm 'Fix a bug'
    echo second > second.txt; git add -A; git commit -qm 'Fix another'; git switch -q main""",
    cases=[
        case("git mv lib/old.js lib/legacy.js && git commit -m 'Rename the old file'", "commit", TREE),
        case("git cherry-pick fixes~1", "commit", TREE),
        case(
            "git commit -a --fixup HEAD && GIT_SEQUENCE_EDITOR=true git rebase -i --autosquash HEAD~2",
            "commit",
            TREE,
            before="echo better > fix.txt",
        ),
        case("git reset --hard HEAD~1 && git clean -fd", "commit", TREE, before="mkdir junk; echo x > junk/x"),
        case("git branch -m fixes bugfixes", "commit"),
    ],
)

TEAM = Project(
    "team",
    "git",
    files={**_FILES, ".gitattributes": "*.bat text eol=crlf\n"},
    home={
        ".gitconfig": f"""[pull]
    rebase = true
[rebase]
    autoStash = true
[push]
    autoSetupRemote = true
[alias]
    ci = commit --signoff
[includeIf "hasconfig:remote.*.url:{GIT}/**"]
    path = ~/.config/git/acme
""",
        ".config/git/acme": "[user]\n    name = Dana at Acme\n",
        ".config/git/ignore": "*.local\n",
    },
    setup="publish tool",
    cases=[
        case(
            "git add -A && git ci -m 'Add a starter'",
            "commit",
            before=r"printf 'echo on\r\n' > run.bat; echo x > settings.local",
        ),
        case(
            "git pull",
            "pull",
            "commit",
            TREE,
            before="colleague tool 'echo go > go.bat'; echo draft >> README.md",
        ),
        case("git push", "push", before="git switch -qc docs; git commit -qam 'Draft the docs'"),
        case(
            "git fetch origin && git switch review",
            "pull",
            "commit",
            TREE,
            before="colleague tool 'git switch -qc review; echo ok > review.txt'",
        ),
    ],
)

PACKAGE = Project(
    "suite",
    "git",
    files={
        "README.md": "# Suite\n",
        "packages/ui/button.js": "exports.label = 'Go';\n",
        ".husky/pre-commit": "#!/bin/sh\nfor file in $(git diff --cached --name-only); do\n"
        '    sed -i "s/ *$//" "$file" && git add "$file"\ndone\n',
    },
    setup="git config core.hooksPath .husky",
    folder="packages/ui",
    cases=[
        case("git checkout -b icons && git add .", "commit", before="echo 'exports.icon = 1;   ' > icon.js"),
        case("git commit -m 'Add an icon'", "commit", TREE),
    ],
)

ASSETS = Project(
    "game",
    "git",
    files={**_FILES, ".gitattributes": "*.wav filter=lfs diff=lfs merge=lfs -text\n"},
    setup="git lfs install; publish game; colleague engine 'echo engine > engine.txt'",
    cases=[
        case("git pull --ff-only", "pull", "commit", TREE, before="colleague game 'seq 3000 > theme.wav'"),
        case(f"git submodule add {GIT}/engine.git engine", "pull", "commit", TREE),
    ],
)

PROJECTS = [HISTORY, TEAM, PACKAGE, ASSETS]
