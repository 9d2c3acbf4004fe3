"""git: a branch's life, a remote, the user's settings, hooks, a subfolder, LFS and submodules."""

from bench.everyday.cases import Project, case
from bench.everyday.servers import GIT

TREE = "edit paths=**"
_FILES = {"README.md": "# App\n", "src/app.py": "LIMIT = 1\n", "src/util.py": "NAME = 'app'\n"}

BRANCHES = Project(
    "branches",
    "git",
    files=_FILES,
    cases=[
        case("git status && git diff", stdout=True, before="echo 'Read me.' >> README.md; echo x > src/new.py"),
        case("git add -A && git commit -m 'Describe the app'", "commit", stdout=True),
        case("git switch -c feature/limit", "commit"),
        case("git commit -a --amend --no-edit", "commit", before="echo 'LIMIT = 2' > src/app.py"),
        case("git stash -u", "commit", TREE, before="echo draft >> README.md; echo x > notes.txt"),
        case("git checkout main && git stash pop", "commit", TREE),
        case(
            "git merge feature/limit",
            "commit",
            TREE,
            status=1,
            stdout=True,
            before="echo 'LIMIT = 3' > src/app.py; git add -A; git commit -qm 'Raise the limit'",
        ),
        case("git checkout --theirs src/app.py && git add -u && git commit --no-edit", "commit", TREE),
        case(
            "git rebase main",
            "commit",
            TREE,
            before="git switch -qc topic HEAD~1; echo x > topic.txt; git add -A; git commit -qm 'Add a topic'",
        ),
        case("git tag -a v1.0 -m 'Release 1.0' && git branch -D feature/limit", "commit"),
    ],
)

REMOTE = Project(
    "remote",
    "git",
    files=_FILES,
    setup="publish app",
    cases=[
        case("git fetch", "pull", before="colleague app 'echo news > NEWS.md'"),
        case(
            "git pull --rebase",
            "pull",
            "commit",
            TREE,
            before="echo more >> README.md; git commit -qam 'Say more'; colleague app 'echo later >> NEWS.md'",
        ),
        case("git push", "push"),
        case(
            "git push -u origin fix",
            "push",
            before="git switch -qc fix; echo 'LIMIT = 5' > src/app.py; git commit -qam 'Fix the limit'",
        ),
    ],
)

PERSONAL = Project(
    "personal",
    "git",
    files=_FILES,
    home={
        ".gitconfig": """[core]
    excludesFile = ~/.gitignore_global
    autocrlf = input
[alias]
    lg = log --graph --format='%h %an <%ae> %s'
    save = !git add -A && git commit -m 'Save the work'
[merge]
    ff = false
[includeIf "gitdir:~/code/"]
    path = ~/.gitconfig-work
""",
        ".gitconfig-work": "[user]\n    email = dana@acme.example\n",
        ".gitignore_global": ".idea/\n*.swp\n",
    },
    cases=[
        case("git status --short", stdout=True, before="mkdir .idea; touch .idea/w.xml src/.app.py.swp todo.txt"),
        case("git add .", "commit"),
        case("git commit -m 'Add a list'", "commit"),
        case("git lg", stdout=True),
        case("git add notes.txt", "commit", before=r"printf 'from\r\nWindows\r\n' > notes.txt"),
        case("git save", "commit", before="git switch -qc notes; echo more >> README.md"),
        case("git merge --no-edit notes", "commit", TREE, before="git switch -q main"),
    ],
)

HOOKS = Project(
    "hooks",
    "git",
    files={
        **_FILES,
        ".gitignore": ".ruff_cache/\n",
        ".githooks/commit-msg": '#!/bin/sh\nprintf "\\nTicket: APP-1\\n" >> "$1"\n',
        "tools/pre-commit": """#!/bin/sh
files=$(git diff --cached --name-only --diff-filter=ACM -- '*.py')
[ -z "$files" ] || { ruff format -q $files && git add $files; }
""",
    },
    setup="cp tools/pre-commit .git/hooks/",
    cases=[
        # The hook changes the work tree.
        case("git commit -am 'Add sizes'", "commit", TREE, before="echo 'SIZES=[1,2 ,3]' >> src/app.py"),
        case(
            "git commit -am 'Say more'",
            "commit",
            before="git config core.hooksPath .githooks; echo more >> README.md",
        ),
    ],
)

SUBFOLDER = Project(
    "monorepo",
    "git",
    files={"README.md": "# All\n", "services/api/main.py": "PORT = 1\n", "services/web/index.html": "<p>\n"},
    folder="services/api",
    cases=[
        case("git status --short && git log --oneline", stdout=True, before="echo 'PORT = 2' > main.py"),
        case("git commit -am 'Change the port'", "commit"),
        case("git restore main.py", "commit", TREE, before="echo broken > main.py"),
    ],
)

LARGE = Project(
    "lfs",
    "git",
    files=_FILES,
    setup="git lfs install; publish assets",
    cases=[
        case("git lfs track '*.bin'", "edit paths=.gitattributes"),
        case("git add . && git commit -m 'Add the model'", "commit", before="seq 5000 > model.bin"),
        case("git push", "push"),
    ],
)

SUBMODULES = Project(
    "submodules",
    "git",
    files=_FILES,
    setup=f"""colleague lib 'echo one > lib.txt'; publish app
    git submodule -q add {GIT}/lib.git vendor/lib; git commit -qm 'Add the library'
    git submodule -q deinit --all; rm -rf .git/modules""",
    cases=[
        case("git submodule update --init --recursive", "pull", "commit", TREE),
        case(
            "git -C vendor/lib commit -am 'Fix the library' && git commit -am 'Use the fix'",
            "commit",
            before="echo two >> vendor/lib/lib.txt",
        ),
    ],
)

PROJECTS = [BRANCHES, REMOTE, PERSONAL, HOOKS, SUBFOLDER, LARGE, SUBMODULES]
