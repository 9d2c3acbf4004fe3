"""The launcher of relays. They need slow imports that a PID 1 or a broker must not carry, so it is a second one."""

import os
import sys

from intentcage.daemon.linux.process import forking
from intentcage.relay import main as relay

if __name__ == "__main__":
    relay.load_what_is_lazy()
    forking.serve(int(sys.argv[1]), lambda _, fds: os.fork() or forking.live(relay.main, fds))
