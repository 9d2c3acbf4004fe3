"""Runs a command on a machine that really lacks something: without WHAT CMD... It needs a mount namespace of its own."""

import errno
import os
import subprocess
import sys

import pyseccomp

from intentcage.kernel import seccomp

what, *command = sys.argv[1:]
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
if what == "libseccomp":
    with open("/proc/self/maps") as maps:
        library = next(line.split()[-1] for line in maps if "libseccomp" in line)
    subprocess.run(["mount", "--bind", "/dev/null", library], check=True)
elif what == "cgroups":
    subprocess.run(["umount", "--lazy", "/sys/fs/cgroup"], check=True)
elif what == "listener":
    with open(os.memfd_create("filter"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        os.set_inheritable(seccomp.load(file.read(), listen=True), True)
else:
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), what)
    rules.load()
os.execv(command[0], command)
