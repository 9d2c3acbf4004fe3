"""What is inferred from a command line, and that it is enough for the real programs."""

import os
import shutil
import subprocess

import pytest

from intentcage.adapters.infer import infer
from tests.support import GIT, host, major, ok, records

# Each of these also runs, with no sandbox and with these paths alone.
EDITS = {
    "echo hi > new.txt 2>/dev/null": "new.txt",
    "ls 2>&1 >> 'two words' | cat": "two words",
    "echo > new a.txt; cat <> b.txt": "new,b.txt",
    "cd src && echo x > y; (cd deep; touch z); touch w": "src/y,src/deep/z,src/w",
    "pushd src >/dev/null; popd >/dev/null; cd docs; cd - >/dev/null; touch x": "x",
    "cat <<'E' > src/new.py\nrm -rf $(touch no) > no\nE": "src/new.py",
    "cat <<E > one | tee two\n$(touch three)\nE": "one,three,two",
    "sh <<E\ntouch inner\nE": "inner",
    "bash -ec 'cd docs; touch \"$1\"' - given": "docs/given",
    "env A=1 nice -n 1 timeout 60 tee -a c.log <<< hi": "c.log",
    "rm *.log": "c.log",
    "rm src/[m].p?": "src/m.py",
    'for f in *.txt; do mv "$f" "${f%.txt}.md"; done': "a.md,a.txt,b.md,b.txt",
    "d=out; mkdir -p $d/{x,y} src; touch f{1..2}": "out/x,out/y,f1,f2",
    'save() { echo > "$1.out"; }; save one': "one.out",
    "i=0; while [ $i != 2 ]; do touch part$i; i=$((i+1)); done": "part*",
    "for ((i = 0; i < 2; i++)); do touch c$i; done; n=1; ((n += 1)); touch n$n ${none:-d}": "c*,n*,d",
    "env OUT=docs sh -c 'touch $OUT/e'; cd $(echo src | rev | rev); touch f": "docs/e,**/*/f",
    "find . -name deep -prune -o -name '*.py' -exec rm {} +": "src/m.py,src/n.py",
    'touch "log-$(date +%Y).txt"': "log-*.txt",
    "touch 'a*b' 'c,d' $'e\\tf' ./~": r"a\*b,c\,d,e\x09f,\~",
    "echo new > link": "docs/q.md",
    "rm link": "link",
    "cp a.txt b.txt docs": "docs/a.txt,docs/b.txt",
    "mv src/deep moved": "moved,src/deep",
    "ln -s ../a.txt docs; ln b.txt hard": "docs/a.txt,hard,b.txt",
    "sed -i.bak -e s/old/new/ a.txt; perl -pi -e s/old/new/ b.txt": "a.txt,a.txt.bak,b.txt",
    "chmod -w a.txt; truncate -s 2 b.txt; sort -o sorted c.log; dd if=a.txt of=copy": "a.txt,b.txt,sorted,copy",
    "awk '{ print > \"by-\" $1 }' a.txt; split -l 1 a.txt piece": "by-*,piece*",
    "gzip -n a.txt; gzip -n b.txt; gunzip a.txt.gz": "a.txt.gz,a.txt,b.txt.gz,b.txt",
    "tar cf all.tar docs && mkdir out && tar -xf all.tar -C out": "all.tar,out",
    "find . -name '*.pyc' -delete": "src/deep/p.pyc",
    "find src -maxdepth 1 -type f ! -name 'n*' -exec cp {} {}.orig \\;": "src/m.py.orig",
    "find . -path ./src -prune -o -name '*.md' -print0 | xargs -0 rm": "docs/q.md",
    "find src -name 'o.py' -execdir touch made \\;": "src/deep/made",
    'find docs -type f | while read -r f; do cp "$f" "$(basename "$f" .md).txt"; done': "q.txt",
    "ls *.txt | head -1 | xargs -I{} sh -c 'echo > {}.done'": "a.txt.done,b.txt.done",
    "grep -rl old src --include='*.py' | xargs sed -i s/old/new/": "src/**/*.py",
    "touch new.txt; gzip -n *.txt": "new.txt,a.txt.gz,a.txt,b.txt.gz,b.txt,new.txt.gz",
    "echo a.txt > list; rm $(cat list)": "**",
}

pytestmark = pytest.mark.usefixtures("in_this_process")


def contents(folder):
    found = {path: path.lstat().st_mode for path in folder.rglob("*")}
    return {
        p.relative_to(folder): (mode, p.is_file() and p.suffix != ".tar" and p.read_bytes())
        for p, mode in found.items()
    }


@pytest.mark.parametrize(("script", "paths"), EDITS.items())
def test_a_command_gets_just_what_it_changes_and_works_with_that(rules, project, top, box, script, paths):
    (intent,) = infer(script, rules=rules, workspace=str(project))
    assert (intent.name, ",".join(intent.params["paths"])) == ("edit", paths)
    shutil.copytree(project, top / "bare", symlinks=True)
    before = contents(project)
    subprocess.run(["bash", "-c", script], cwd=top / "bare", check=True, capture_output=True, stdin=subprocess.DEVNULL)
    result = box.run(["bash", "-c", script], intents=[intent])
    assert (result.exit_code, major(result)) == (0, [])
    assert before != contents(project) == contents(top / "bare")


@pytest.mark.parametrize(
    "script",
    [
        "cat a.txt | grep '>' | sort | uniq -c >&2 # > no",
        "echo 'rm a.txt' \"> b\" https://example.com/",
        "[[ a > b ]] && (( 2 > 1 ))",
        "sed -n 1p a.txt; awk '$1 > 3' a.txt; gzip -c a.txt; tar tf a.tar; find . -name '*.py'",
        "git status; git log -p; git diff; git branch -a; git stash list; pip list; black --check .",
        "echo > /tmp/x; touch ~/x $HOME/y $(mktemp); cd; touch z",
        "touch /etc/x; cat /etc/hostname",
        "mkdir -p src; rm docs; find . -name '*.none' -delete",
        "curl localhost:8000 http://127.0.0.1/ http://10.0.0.1/ http://host.internal/ https://$host/",
        'rm -rf "$UNSET"/* / ../*; touch $UNSET',
        "python3 script.py; ./run.sh a.txt",
        "python3 -c \"open('a.txt', 'w')\"",
        "",
    ],
)
def test_a_command_that_names_nothing_to_lease_gets_nothing(inferred, script):
    assert inferred(script) == ""


@pytest.mark.parametrize(
    ("script", "intents"),
    [
        (
            "curl -fsSLo out.bin -H 'Referer: https://no.example' https://u:p@Example.com/a",
            "edit paths=out.bin; fetch hosts=example.com:443",
        ),
        ("curl -O example.com:8080/files/a.zip?x=1", "edit paths=a.zip; fetch hosts=example.com:8080"),
        ("wget -P docs http://example.com/a.pdf", "edit paths=docs/a.pdf*; fetch hosts=example.com"),
        ("git clone git@example.com:team/tool.git", "edit paths=tool; fetch hosts=example.com:22"),
        ("git add -A && git commit -m 'rm a.txt > b'", "commit"),
        ("git checkout -b topic", "commit"),
        ("git checkout HEAD -- a.txt; git -C src rm m.py", "commit; edit paths=a.txt,src/m.py"),
        ("git reset --hard", "commit; edit paths=**"),
        ("git apply <<E\n--- a/src/m.py\n+++ b/src/m.py\nE", "edit paths=src/m.py"),
        ("python3 -m pip install -r requirements.txt; npm ci", "install; build"),
        ("python -m pytest --junitxml report.xml > build/log", "build; edit paths=report.xml"),
        ("npm run build && make -j2", "build"),
        ("gcc -O2 -o prog main.c", "build; edit paths=prog"),
        ("tool --output=r.csv https://example.org/x", "edit paths=r.csv; fetch hosts=example.org:443"),
        ("read name; rm docs/$name; touch $name.bak", "edit paths=docs,**/*.bak"),
    ],
)
def test_common_tools_get_the_intents_of_their_work(inferred, script, intents):
    assert inferred(script) == intents


def test_arguments_are_not_read_as_shell_text(inferred):
    assert inferred(["echo", "a", ">", "b"]) == ""
    assert inferred(["touch", "$x *"], cwd="src") == r'edit paths="src/$x \\*"'
    assert inferred(["sh", "-c", "echo > b"]) == "edit paths=b"
    assert inferred("echo > $OUT/b", env={"OUT": "docs"}) == "edit paths=docs/b"


def test_a_named_remote_gets_pull_or_push_and_any_other_its_host(inferred, project):
    host(
        project,
        f"{GIT} init -q; git remote add origin https://me:token@example.com/r; git remote add b ssh://example.org/r",
    )
    host(project, "git remote add odd ssh://example.org:2222/r; git remote add near ../r")
    assert inferred("git push") == "commit; push"
    assert inferred("git fetch b", cwd="src") == "commit; pull"
    assert inferred("git pull") == "commit; pull; edit paths=**"
    assert inferred("git ls-remote") == "pull"
    assert inferred("git push https://example.net/r") == "commit; fetch hosts=example.net:443"
    assert inferred("git fetch odd") == "commit; fetch hosts=example.org:2222"
    assert inferred("git fetch near") == "commit"


def test_an_intent_that_needs_a_mandate_is_not_preferred_to_edit(inferred):
    assert inferred("touch a .envrc .mcp.json") == "edit paths=a,.envrc,.mcp.json"


def test_a_repository_is_made_and_committed_to_and_the_log_says_inferred(rules, project, box, log):
    for script in (f"{GIT} init -q", f"git add . && {GIT} commit -qm first", "git mv a.txt z.txt"):
        ok(box.run(["sh", "-c", script], intents=infer(script, rules=rules, workspace=str(project))))
    assert "a.txt -> z.txt" in ok(box.run(["git", "status", "--short"]))
    box.close()
    assert {record["by"] for record in records(log, "intent.granted")} == {"inferred"}


def test_a_forbid_beats_an_inferred_intent(rules, project, box):
    script = "echo x > .mcp.json; echo x > fine"
    result = box.run(["sh", "-c", script], intents=infer(script, rules=rules, workspace=str(project)))
    assert [denial.rule for denial in result.denials] == ["forbid.host-runs"]
    assert (project / "fine").exists() and not (project / ".mcp.json").exists()


def test_too_many_files_become_a_pattern(inferred, project):
    for number in range(1100):
        os.mknod(project / f"docs/{number}.tmp")
    assert inferred("rm docs/*.tmp") == "edit paths=docs/*.tmp"
    assert inferred("find . -name '*.tmp' -delete") == "edit paths=**/*.tmp"
