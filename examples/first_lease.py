"""A denial, a lease that allows the same step, and the lease's end."""

import tempfile
from pathlib import Path

from intentcage.client import Client, Intent

STEP = ["sh", "-c", "echo hi > notes.txt"]
KEEPS_WRITING = ["sh", "-c", "exec 3>> notes.txt; while echo more >&3; do echo wrote; sleep 0.2; done"]

with tempfile.TemporaryDirectory() as folder, Client.embedded() as cage, cage.sandbox(workspace=folder) as box:
    print("1. With no lease, a command cannot write.")
    (denial,) = box.run(STEP).denials
    print(f"   {denial.hint}")

    print("2. Under the intent that the denial names, the same step works.")
    edit = Intent("edit", paths=["notes.txt"], why="take notes")
    assert edit.params == denial.intent.params
    result = box.run(STEP, intents=[edit])
    print(f"   exit code {result.exit_code}; notes.txt holds {Path(folder, 'notes.txt').read_text()!r}")

    print("3. When a lease ends, a file that is already open is taken back.")
    result = box.run(KEEPS_WRITING, intents=[Intent("edit", paths=["notes.txt"], ttl="1s")])
    (end,) = result.lease_ends
    print(f"   {result.stdout.count(b'wrote')} writes, then the {end.cause}: {result.stderr.decode().strip()}")
    for holder in end.holders:
        print(f"   {holder.program} was {holder.fate}: {holder.reason}")
