"""A scripted daemon asks a real monitor for what it should not get. Each test first shows the honest request working."""

import contextlib
import json
import os
import socket
import stat
import subprocess

import pytest

from intentcage.kernel.credentials import peer
from intentcage.monitor import requests
from intentcage.monitor.ids import DAEMON_ID, SANDBOX_IDS
from intentcage.protocol import notices
from intentcage.protocol.log.records import Checkpoint
from tests import census, support
from tests.people import OWNER, STRANGER
from tests.support import NOBODY

DENIED = "Permission denied"


def tree(ticket, path, uid=OWNER, groups=(OWNER,), sandbox=SANDBOX_IDS[0]):
    return f"ask(Tree({ticket}, {bytes(path)!r}, Owner({uid}, {groups}, {sandbox}), True))"


def test_the_daemon_has_no_id_but_its_own_and_reads_no_closed_file(daemon, homes):
    assert set(census.owners([support.daemon_of(daemon.process.pid)]).values()) == {DAEMON_ID}
    assert daemon("read('/etc/passwd')").startswith("root:")
    for uid, home in homes.items():
        assert daemon.refusal(f"read({str(home / 'file')!r})") == DENIED
        assert daemon.refusal(f"(os.seteuid({uid}), read({str(home / 'file')!r}))") == DENIED
        daemon("os.seteuid(0)")


def test_nothing_is_left_of_the_rights_with_which_it_read_its_settings(unconfined, homes):
    file = str(homes[0] / "file")
    assert unconfined(f"read({file!r})") == "0"
    unconfined.confine()
    assert unconfined.refusal(f"read({file!r})") == DENIED
    held = (
        "[f'/proc/self/{name}' for name in ('exe', 'cwd', 'root', *('fd/' + n for n in os.listdir('/proc/self/fd')))]"
    )
    files = f"[path for path in {held} if os.path.isfile(path) or os.path.isdir(path)]"
    owners = unconfined(f"[os.stat(path).st_uid for path in {files}]")
    assert len(owners) >= 3 and 0 not in owners  # which is the daemon's own id in there


def test_it_names_its_own_files_once_and_before_any_caller(unconfined, homes):
    assert "yet to name" in unconfined.refusal("ask(Accept())")
    (homes[0] / "beside").write_text("no setting")
    unconfined.confine([homes[0] / "file"])
    assert unconfined(f"read({str(homes[0] / 'file')!r})") == "0"
    assert unconfined(f"os.listdir({str(homes[0])!r})") == ["file"]
    unconfined.refusal(f"open({str(homes[0] / 'file')!r}, 'w')")
    assert "already" in unconfined.refusal(f"ask(Confine(b'/', None, ({bytes(homes[OWNER])!r},), ()))")
    assert (homes[0] / "file").read_text() == "0"


def test_a_view_gives_its_callers_rights_and_no_others(daemon, homes):
    _, ticket = daemon.call(OWNER)
    assert daemon(f"read_in_view({ticket}, {str(homes[OWNER] / 'file')!r}, {OWNER})") == str(OWNER)
    for uid in (STRANGER, 0):
        for taken in (OWNER, uid, 0):
            assert daemon.refusal(f"read_in_view({ticket}, {str(homes[uid] / 'file')!r}, {taken})") == DENIED


def test_another_users_folder_is_refused_and_a_wider_tree_does_not_open_it(daemon, homes, top):
    _, ticket = daemon.call(OWNER)
    assert daemon(f"read('file', {tree(ticket, homes[OWNER])})") == str(OWNER)
    (homes[OWNER] / "link").symlink_to(homes[STRANGER])
    for uid in (STRANGER, 0):
        assert daemon.refusal(tree(ticket, homes[uid])) == DENIED
        assert daemon.refusal(tree(ticket, homes[uid] / "file")) == DENIED
        assert daemon.refusal(f"read('home-{uid}/file', {tree(ticket, top)})") == DENIED
    assert "symbolic links" in daemon.refusal(tree(ticket, homes[OWNER] / "link"))
    assert "plain" in daemon.refusal(tree(ticket, top / f"state/homes/../../home-{STRANGER}"))
    daemon(f"os.symlink({str(homes[STRANGER])!r}, {str(top / 'state/homes/link')!r})")
    assert "symbolic links" in daemon.refusal(tree(ticket, top / "state/homes/link"))


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        *(({"sandbox": id}, "no id for a sandbox") for id in (0, STRANGER, DAEMON_ID, 69_999, 100_000)),
        *(({"uid": uid}, "own user and groups") for uid in (0, STRANGER)),
        *(({"groups": (OWNER, gid)}, "own user and groups") for gid in (0, STRANGER)),
    ],
)
def test_an_id_outside_the_range_or_another_owner_is_refused(daemon, homes, wanted, cause):
    _, ticket = daemon.call(OWNER)
    assert daemon(f"os.fstat({tree(ticket, homes[OWNER], sandbox=99_999)}).st_uid") == 99_999
    assert cause in daemon.refusal(tree(ticket, homes[OWNER], **wanted))


def test_a_caller_who_has_gone_is_refused_once_no_sandbox_keeps_it(daemon, homes):
    connection, ticket = daemon.call(OWNER)
    release = f"link.send(msgspec.msgpack.encode(Release({ticket})))"
    daemon(release)  # with nothing kept, it cannot take the connection's place
    daemon(f"ask(Keep({ticket}))")
    connection.close()
    daemon(tree(ticket, homes[OWNER]))
    daemon(release)
    for number in (ticket, ticket + 1, 0):
        for request in (
            tree(number, homes[OWNER]),
            f"ask(View({number}))",
            f"ask(Keep({number}))",
            f"ask(Reopen({number}, 0), os.open('/etc/passwd', os.O_PATH))",
            f"ask(Connect({number}, b'/x'), socket.socket(socket.AF_UNIX).detach())",
            f"ask(Overlay({number}, b'/x', b'/y', None, True))",
        ):
            assert daemon.refusal(request) == "its caller has gone"
    connection, ticket = daemon.call(OWNER)
    connection.close()
    assert daemon.refusal(f"ask(Keep({ticket}))") == "its caller has gone"


def test_a_file_is_opened_again_only_with_its_callers_rights_and_never_in_proc(daemon, homes, top):
    _, ticket = daemon.call(OWNER)
    for uid, home in homes.items():
        os.link(home / "file", top / str(uid))

    def reopened(path):
        return f"os.read(ask(Reopen({ticket}, 0), os.open({str(path)!r}, os.O_PATH)), 99).decode()"

    assert daemon(reopened(top / str(OWNER))) == str(OWNER)
    assert {daemon.refusal(reopened(top / str(uid))) for uid in (STRANGER, 0)} == {DENIED}
    for path in (f"/proc/{daemon.process.pid}/status", "/dev/null", top):
        assert "only a regular file" in daemon.refusal(reopened(path))


def test_a_socket_is_connected_as_its_caller_and_only_if_they_could(daemon, top):
    _, ticket = daemon.call(OWNER)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path := top / "server"))
        server.listen()
        connect = f"ask(Connect({ticket}, {bytes(path)!r}), socket.socket(socket.AF_UNIX).detach())"
        path.chmod(0o600)
        assert daemon.refusal(connect) == DENIED
        path.chmod(0o666)
        daemon(connect)
        with server.accept()[0] as accepted:
            assert peer(accepted.fileno())[1:3] == (OWNER, OWNER)


def test_an_overlay_copies_nothing_that_its_caller_cannot_read_whatever_the_stage_holds(daemon, homes, top):
    _, ticket = daemon.call(OWNER)
    os.rename(homes[STRANGER], homes[OWNER] / "closed")
    (homes[OWNER] / "closed/file").chmod(0o644)  # only its folder guards it, and the stage has an open one of that name
    os.link(homes[0] / "file", homes[OWNER] / "roots")
    stage = top / "state/stages/made"
    daemon(f"[os.makedirs({str(stage)!r} + name, 0o777) for name in ('/upper/closed', '/work')]")
    request = f"Overlay({ticket}, {bytes(homes[OWNER])!r}, {bytes(stage)!r}, Owner({OWNER}, ({OWNER},), 70000), True)"
    merged = daemon(f"ask({request})")

    def move(name):
        return f"os.rename({name!r}, 'moved', src_dir_fd={merged}, dst_dir_fd={merged})"

    daemon(move("file"))
    assert daemon(f"read({str(stage / 'upper/moved')!r})") == str(OWNER)
    for name in ("roots", "closed/file"):
        daemon.refusal(move(name))
        daemon.refusal(f"read({name!r}, {merged})")
    assert "state folder" in daemon.refusal(f"ask({request.replace(str(stage), str(top))})")


def test_no_other_user_reaches_what_the_daemon_makes_in_the_state_folder(unconfined, top):
    (state := top / "state").mkdir(0o755)
    unconfined.confine()
    made = str(state / "homes/program")
    unconfined(f"(os.mknod({made!r}), os.chmod({made!r}, 0o4755), os.chmod({str(state / 'homes')!r}, 0o777))")
    with contextlib.suppress(Exception):
        unconfined(f"os.chmod({str(state)!r}, 0o777)")
    assert (os.stat(made).st_uid, stat.S_IMODE(os.stat(made).st_mode)) == (0, 0o4755)
    assert subprocess.run(["test", "-e", made], **support.as_nobody()).returncode == 1


def test_a_state_folder_that_others_use_is_refused_and_left_as_it_is(unconfined, top):
    (state := top / "state").mkdir(0o755)
    (state / "theirs").touch()
    assert "mode 700" in unconfined.refusal(f"ask(Confine({bytes(state)!r}, None, (), ()))")
    assert stat.S_IMODE(state.stat().st_mode) == 0o755


def test_a_job_that_is_not_listed_is_refused(unconfined, top):
    (out := top / "out").mkdir()
    out.chmod(0o777)
    program = (b"/bin/sh", b"-c", b"touch %s/$(id -u)" % bytes(out))
    unconfined.confine(receivers=f"Receiver({STRANGER}, {program}), Receiver(CALLER, {program})")
    connection, ticket = unconfined.call(OWNER)
    subject = Checkpoint("1:head", None, [], "key", "signature")
    packed = notices.pack(notices.Delivery("id", subject, None, False, (), (), {}))

    def notify(user, program):
        job = f"(job := socket.socket(fileno=ask(Notify(Receiver({user}, {program}), {ticket}))))"
        return f"({job}.sendall({packed!r}), job.shutdown(socket.SHUT_WR), job.recv(999).decode())[2]"

    for user in (STRANGER, requests.CALLER, NOBODY):
        assert json.loads(unconfined(notify(user, program)))["reason"] == ""
    assert {path.name: path.stat().st_uid for path in out.iterdir()} == {str(n): n for n in (OWNER, STRANGER, NOBODY)}
    for user, words in ((0, program), (OWNER, program), (STRANGER, program[:1]), (requests.CALLER, (*program, b"x"))):
        assert "did not name" in unconfined.refusal(notify(user, words))
    connection.close()
    assert unconfined.refusal(notify(requests.CALLER, program)) == "its caller has gone"


@pytest.mark.parametrize(
    ("packet", "fds", "cause"),
    [
        ("b'\\xc1'", "", "malformed"),
        ("b'\\x91' * 100000", "", "malformed"),
        ("msgspec.msgpack.encode({'type': 'Spawn', 'argv': ['id']})", "", "malformed"),
        ("msgspec.msgpack.encode({'type': 'View', 'ticket': -1})", "", "malformed"),
        ("msgspec.msgpack.encode({'type': 'View', 'ticket': 1, 'uid': 0})", "", "malformed"),
        ("msgspec.msgpack.encode(Tree(1, b'/' * 4096, None, True))", "", "malformed"),
        ("msgspec.msgpack.encode(OpenIds()) + b'x'", "", "malformed"),
        ("bytes(LARGEST + 1)", "", "at most"),
        ("msgspec.msgpack.encode(OpenIds())", "0", "takes 0 descriptors"),
        ("msgspec.msgpack.encode(ReadMarks())", "", "takes 1 descriptors"),
        ("msgspec.msgpack.encode(ReadMarks())", "*[0] * 253", "takes 1 descriptors"),
    ],
)
def test_a_malformed_or_oversized_message_is_refused_and_costs_nothing(daemon, packet, fds, cause):
    def held():
        daemon("os.close(ask(OpenIds()))")
        daemon("raw(b'x')")  # so that it has closed what it gave
        return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))

    before = held()
    assert cause in daemon(f"raw({packet}, {fds})")
    assert held() == before


def test_a_setting_that_a_user_can_redirect_gives_no_closed_file_of_anothers(unconfined, homes):
    setting = homes[OWNER] / "file"
    unconfined.confine([setting])
    again = f"(namespaces.setns(ask(OwnView()), namespaces.CLONE_NEWNS), read({str(setting)!r}))[1]"
    assert unconfined(again) == str(OWNER)
    for uid in (0, STRANGER):
        for make in (os.symlink, os.link):
            setting.unlink()
            make(homes[uid] / "file", setting)
            unconfined.refusal(again)
            unconfined.refusal(f"read({str(homes[uid] / 'file')!r})")
