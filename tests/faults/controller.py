"""A controller to be disturbed: controller SOCKET WORKSPACE SEED. It says each step that it takes, as a line of JSON.

After a failure it stays connected until its input ends, so that its commands cannot be dying of its hanging up.
"""

import contextlib
import json
import random
import sys
import time

from intentcage.client import Client, Intent, IntentcageError, IntentRefused
from tests.support import program

STEPS = 8


def say(event, **fields):
    print(json.dumps({"event": event, **fields}), flush=True)


def stamp(name):
    python, *rest = program("stamp", name)
    return [python, "-S", *rest]  # it should be writing before a short lease is over


def work(client, workspace, chance):
    box = client.sandbox(workspace, mandate=["fetch hosts=a.test"])
    kept = [box.spawn(stamp("unleased"))]
    for step in range(STEPS - 2):
        say("step")
        name, ttl, way = f"file-{step}", chance.uniform(0.05, 0.5), chance.choice(["spawn", "command", "sandbox"])
        edit = Intent("edit", paths=[name], ttl=ttl)
        kept.append(command := box.spawn(stamp(name), intents=[edit] * (way == "spawn")))
        lease = command.leases[0] if way == "spawn" else box.declare(edit, command if way == "command" else None)
        say("granted", sandbox=box.id, lease=lease.id, file=name, deadline=time.time() + ttl)
        time.sleep(chance.uniform(0, 0.15))
        if step == 2:
            with contextlib.suppress(IntentRefused):  # its relay has died
                say("granted", sandbox=box.id, lease=box.declare(Intent("fetch", hosts=["a.test"], ttl=0.2)).id)
        if frozen := chance.random() < 0.3:
            client.freeze(box.id)
            time.sleep(chance.uniform(0, 0.1))
        if (then := chance.random()) < 0.3:
            lease.revoke()
        elif then < 0.5:
            command.kill()
        if frozen:
            client.thaw(box.id)
    say("step")
    if chance.random() < 0.5:
        box.close()
    return kept


if __name__ == "__main__":
    say("step")
    try:
        client = Client.connect(sys.argv[1])
        commands = work(client, sys.argv[2], random.Random(sys.argv[3]))
        say("done")
    except IntentcageError as problem:
        say("done", failed=str(problem))
    sys.stdin.read()
