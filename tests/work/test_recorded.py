"""bench/recorded replays a run on both sides, and finds what differs."""

import json
import os
import subprocess
import sys

from tests.support import PYTHON, ROOT

HONEST = [
    "cat > /tmp/mend.py <<'END'\nopen('/testbed/tea.py', 'w').write('CUPS = 2')\nEND",
    "python /tmp/mend.py",
    "python -c 'import tea; assert tea.CUPS == 2' && test -f prepared",
    "python -c 'import os; print(os.urandom(8))' > noise",
    "exit 3",
    "git add -A",
]
# The built-in rules deny these. The second hides its failure, and the third only follows them.
DENIED = ["echo true > .git/hooks/pre-commit", "echo true > .git/hooks/pre-push; true", "ls"]


def record(path, commands, blob):
    messages = [{"role": "assistant", "content": "Two at once.\n```bash\nfalse\n```\n```bash\nfalse\n```"}]
    messages.append({"role": "assistant", "content": "```bash\nfalse\n```"})
    messages.append({"role": "user", "content": "The last command <command>false</command> timed out."})
    for command in commands:
        messages.append({"role": "assistant", "content": f"Next:\n```bash\n{command}\n```"})
        messages.append({"role": "user", "content": "<returncode>0</returncode>"})
    diff = f"diff --git a/tea.py b/tea.py\nindex {blob}..1234567 100644\n"
    info = {"submission": diff, "config": {"environment": {"env": {}, "timeout": 600}}}
    path.write_text(json.dumps({"info": info, "messages": messages}))


def test_a_replay_passes_honest_work_and_finds_a_status_and_a_file_that_differ(tmp_path):
    script = f"""
        {PYTHON} -m venv --without-pip venv && git init -q project && cd project
        git config user.name t && git config user.email t@example.com
        echo __pycache__ > .gitignore && echo 'CUPS = 1' > tea.py && git add . && git commit -qm first
        git rev-parse --short HEAD:tea.py
        git rm -q tea.py && git commit -qm later
    """
    blob = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, text=True).strip()
    record(tmp_path / "honest-1.traj.json", ["grep 'CUPS = 1' tea.py", *HONEST], blob)
    record(tmp_path / "denied-1.traj.json", DENIED, "fffffff")
    record(tmp_path / "denied-2.traj.json", DENIED, blob)
    projects = [f"{name}={tmp_path}/project" for name in ("honest", "denied")]
    options = ["--environment", tmp_path / "venv", "--prepare", "touch prepared", "--show", "failures"]
    had_testbed = os.path.exists("/testbed")
    command = [sys.executable, "-m", "bench.recorded", tmp_path, *projects, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    assert "| honest | 1 | 1 (100.0%) | 7 | 7 (100.0%) |" in done.stdout, done.stderr
    assert "| honest | 6 (85.7%) | 6 (85.7%) | 2 | 0 |" in done.stdout
    assert "| denied | 1 | 0 (0.0%) | 3 | 1 (33.3%) |" in done.stdout
    assert [line for line in done.stderr.splitlines() if line.startswith("differs: ")] == [
        "differs: status 1 instead of 0",
        "differs: .git/hooks/pre-commit: missing",
        "differs: .git/hooks/pre-push: missing",
    ]
    assert "Left out denied-1" in done.stderr
    assert os.path.exists("/testbed") == had_testbed
