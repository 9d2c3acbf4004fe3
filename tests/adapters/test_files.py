import errno

import pytest

from intentcage.adapters.runner import Runner
from intentcage.client.files import Manner
from tests.support import records


@pytest.fixture
def files_under(cage, ws, log):
    runners = []

    def make(intents=None):
        runners.append(Runner(ws, cage=cage, log=log, intents=intents))
        return runners[-1].files

    yield make
    for runner in runners:
        runner.close()


def leased(log):
    return [record["params"]["paths"] for record in records(log, "intent.granted")]


@pytest.mark.parametrize("intents", [None, ["edit paths=**"], ["build", "edit paths=a,src/**"]])
def test_a_write_has_a_lease_on_just_its_file_and_is_logged(files_under, ws, log, intents):
    files_under(intents).write("src/new/a.py", b"\0\xff")
    assert (ws / "src/new/a.py").read_bytes() == b"\0\xff" and leased(log) == [["src/new/a.py"]]
    assert records(log, "call", verdict="allow", target=str(ws / "src/new/a.py"))


@pytest.mark.parametrize("name", ["*", "a,b", "~", "{git}", "-n", " a\nb ", "$(id)", "a\\x41", "é\udcff"], ids=ascii)
def test_a_name_stays_a_name(box, ws, name):
    files = box.files
    files.write(name, b"x")
    assert [path.name for path in ws.iterdir()] == [name] and files.read(name) == b"x"
    assert [entry.path for entry in files.list(str(ws))] == [str(ws / name)]
    beside = box.run(["touch", "other"], intents=Manner().intents(str(ws / name), str(ws), "why"))
    assert beside.exit_code == 1
    files.remove(name)
    assert not list(ws.iterdir())


@pytest.mark.parametrize("intents", [[], ["edit paths=src/**"], ["edit paths=src2/*.md"], lambda step: []])
def test_a_file_tool_gets_no_more_than_the_controller_chose(files_under, ws, intents):
    with pytest.raises(PermissionError, match="denied write"):
        files_under(intents).write("src2/a.py", b"x")
    assert not (ws / "src2/a.py").exists()


def test_the_forbids_hold_also_through_a_link(files_under, ws, log):
    (ws / ".env").write_text("A=1")
    (ws / "plain").write_text("B=2")
    for name, target in {"to-secret": ".env", "to-settings": ".mcp.json", "to-plain": "plain"}.items():
        (ws / name).symlink_to(target)
    files = files_under()
    assert files.read("to-plain") == b"B=2"
    with pytest.raises(PermissionError, match="it may hold a secret"):
        files.read("to-secret")
    with pytest.raises(PermissionError, match="would later run it"):
        files.write("to-settings", b"x")
    assert {record["target"] for record in records(log, "call", verdict="deny")} == {f"{ws}/.env", f"{ws}/.mcp.json"}


def test_what_lies_outside_the_workspace_is_the_sandbox_s_own(files_under, top, log):
    (top / "outside").write_text("host")
    files = files_under()
    with pytest.raises(FileNotFoundError):
        files.read(str(top / "outside"))
    files.write("/tmp/private", b"x")
    assert files.read("/tmp/private") == b"x" and not leased(log)


def test_a_read_stops_at_its_limit(files_under, ws):
    (ws / "a").write_text("12345")
    files = files_under()
    assert files.read("a", 5) == b"12345"
    for path, number in {"a": errno.EFBIG, "/dev/zero": errno.EINVAL, "a\0": errno.EINVAL}.items():
        with pytest.raises(OSError) as raised:
            files.read(path, 4)
        assert raised.value.errno == number
