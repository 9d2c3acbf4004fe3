"""Root without CAP_SYS_ADMIN becomes a plain user, and says what that user cannot do."""

import pytest

from tests.container.runc import CAPABILITIES, OWNER
from tests.support import NOBODY, snapshot

OTHER = 4321
STARTED = """
intentcage daemon 2> /tmp/said & daemon=$!
until grep -q listening /tmp/said; do kill -0 $daemon; sleep 0.02; done
"""
# It prints, for each user, whether a socket can be reached.
REACH = """
import socket, subprocess, sys
def reach(address, *users):
    source = f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})"
    for uid in users:
        done = subprocess.run([sys.executable, "-Sc", source], user=uid, group=uid, capture_output=True, text=True)
        print(uid, done.stderr.splitlines()[-1].split(":")[0] if done.returncode else "reached")
"""
ONLY_ROOT = ["0 reached", *(f"{uid} PermissionError" for uid in (OWNER, NOBODY, OTHER))]


def python(source):
    return f"python3 - <<'END'\n{REACH}{source}\nEND\n"


def test_the_command_line_runs_as_the_folders_owner_and_undoes_later(contained, ws):
    script = """
    intentcage run -i 'edit paths=a' -- sh -c 'id -G; grep CapEff /proc/self/status; echo hi > a'
    stat -c %u:%g a; intentcage changes | tail -n 1; intentcage undo
    """
    done = contained(script)
    assert done.stdout.split() == [str(OWNER), "CapEff:", "0" * 16, f"{OWNER}:{OWNER}", "made", "a"], done.stderr
    assert (done.returncode, list(ws.iterdir())) == (0, [])


def test_in_roots_folder_it_runs_as_nobody_and_changes_no_owner(contained, ws):
    (ws / "a").write_text("read\n")
    before = snapshot(ws)["a"]
    done = contained("intentcage run -- sh -c 'id -u; cat a'; intentcage doctor", owner=0)
    assert done.stdout.startswith(f"{NOBODY}\nread\n") and f"chown -R {NOBODY}:{NOBODY} /work" in done.stdout
    assert (snapshot(ws)["a"], ws.stat().st_uid) == (before, 0)


def test_a_daemon_serves_root_alone_and_removes_its_socket(contained):
    path = "/run/intentcage/daemon.sock"
    connect = f"import os, socket; print(os.strerror(socket.socket(socket.AF_UNIX).connect_ex('{path}')))"
    script = f"""{STARTED}python3 /opt/tests/trial.py
{python(f"reach({path!r}, 0, {OWNER}, {NOBODY}, {OTHER})")}
    intentcage run -- python3 -c "{connect}"
    kill $daemon; wait $daemon; ls /run/intentcage; cat /tmp/said >&2
    """
    done = contained(script)
    assert done.stdout.splitlines() == [str(OWNER), *ONLY_ROOT, "No such file or directory"], done.stderr
    assert done.returncode == 0
    assert f"runs as uid {OWNER}" in done.stderr


def test_an_embedded_daemon_is_reached_by_root_alone_even_as_nobody(contained):
    source = f"""
import os
from intentcage.client.core import ClientCore
from intentcage.client.wire import drive
daemon = drive(ClientCore.embed(None, None))
reach(daemon.embedded.address.replace("self", str(os.getpid())), 0, {OWNER}, {NOBODY}, {OTHER})
print("abstract names:", open("/proc/net/unix").read().count("@"))
"""
    assert contained(python(source), owner=0).stdout.splitlines() == [*ONLY_ROOT, "abstract names: 0"]


def test_the_user_can_be_named(contained):
    assert contained(f"INTENTCAGE_USER={OTHER} intentcage run -- id -u").stdout == f"{OTHER}\n"


@pytest.mark.parametrize(
    ("script", "keywords", "told"),
    [
        ("INTENTCAGE_USER=root intentcage run -- true", {}, "must name a user other than root"),
        ("INTENTCAGE_USER=no-one intentcage run -- true", {}, "INTENTCAGE_USER: there is no user 'no-one'"),
        (
            "INTENTCAGE_STATE=/root/s intentcage run -- true",
            {},
            f"mkdir -p /root/s && chown -R {OWNER}:{OWNER} /root/s",
        ),
        ("intentcage run --workspace /root/project -- true", {}, f"runs as uid {OWNER}"),
        ("intentcage daemon --log /log", {}, f"runs as uid {OWNER}"),
        ("INTENTCAGE_USER=0 intentcage daemon", {}, "must name a user other than root"),
        ("intentcage daemon --group root", {}, "serves only root"),
        ("intentcage daemon", {"capabilities": set(CAPABILITIES) - {"KILL"}}, "lacks CAP_KILL"),
        ("intentcage run -- true", {"capabilities": []}, "--cap-add SETUID --cap-add SETGID"),
        ("intentcage run -- true", {"packages": "/root/lib"}, "chmod o+rX /root\n"),
    ],
)
def test_what_that_user_cannot_do_is_refused_with_the_remedy(contained, script, keywords, told):
    done = contained(f"{script} || echo $?; ls /run/intentcage 2> /dev/null", **keywords)
    assert done.stdout == "125\n" and told in done.stderr
