"""The program behind container/minimise."""

import sys

from tests.container import runc
from tests.rootless.plain import PlainUser
from tests.support import NOBODY, give_to_nobody, scratch


def failure(plain, without):
    with scratch() as ws:
        give_to_nobody(ws)
        done = runc.run(plain, ws, "python3 /opt/tests/trial.py --long", uid=NOBODY, seccomp=runc.profile(without))
    return done.returncode and done.stderr.strip().rpartition("\n")[2]


with scratch() as folder:
    plain = PlainUser(folder)
    # In this copy the daemon does not look for the calls first, so each must fail where it is used.
    with open(plain.packages / "intentcage/kernel/filtered.py", "a") as file:
        file.write("refused = lambda names: []\n")
    if broken := failure(plain, ()):
        sys.exit(f"it fails with the whole profile: {broken}")
    needless = []
    for name in runc.ADDED:
        broken = failure(plain, [name])
        print(f"{name:14} {broken or 'NOT NEEDED'}"[:200], flush=True)
        needless += [] if broken else [name]
    sys.exit(bool(needless))
