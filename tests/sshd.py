"""An sshd of the tests' own on loopback. It has its own users and /run, in a mount namespace."""

import contextlib
import shlex
import socket
import subprocess

from tests import support

UNPACKED = support.ROOT / ".tools/sshd"
SET_UP = (
    'mount -t tmpfs none /run; mkdir /run/sshd; for f in passwd shadow; do mount --bind $f /etc/$f; done; exec "$@"'
)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def sshd(env):
    """Gives its address, and the ssh command that may log in there."""
    with support.scratch() as folder:
        with socket.create_server(("127.0.0.1", 0)) as taken:
            port = taken.getsockname()[1]
        support.host(folder, 'for key in host user; do ssh-keygen -q -t ed25519 -N "" -f $key; done; mkdir home')
        (folder / "passwd").write_text(f"root:*:0:0::{folder}/home:/bin/sh\nsshd:*:65534:65534::/run/sshd:/bin/false\n")
        (folder / "shadow").write_text("root:*:20000::::::\n")
        (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
        settings = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {folder}/host", "StrictModes no", "PidFile none"]
        settings += [f"AuthorizedKeysFile {folder}/user.pub", "PasswordAuthentication no"]
        settings += ["SetEnv " + " ".join(f'"{name}={value}"' for name, value in env.items())]
        for name, key in (("sshd-session", "SshdSessionPath"), ("sshd-auth", "SshdAuthPath")):  # from OpenSSH 9.8 on
            settings += [f"{key} {path}" for path in UNPACKED.glob(f"usr/lib/openssh/{name}")]
        (folder / "config").write_text("\n".join(settings) + "\n")
        command = ["unshare", "--mount", "sh", "-ec", SET_UP, "-", UNPACKED / "usr/sbin/sshd", "-De", "-f"]
        client = ["ssh", "-F", "/dev/null", "-i", folder / "user", "-o", f"UserKnownHostsFile={folder}/known"]
        client += ["-o", "BatchMode=yes", "-o", "IdentityAgent=none", "-o", "IdentitiesOnly=yes"]
        with subprocess.Popen([*command, folder / "config"], cwd=folder) as server:
            try:
                support.eventually(lambda: _listens(port))
                yield f"ssh://root@127.0.0.1:{port}", shlex.join(map(str, client))
            finally:
                server.terminate()
