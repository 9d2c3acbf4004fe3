"""The sandbox's user has the caller's name, and its private home the caller's path."""

import os
import pwd

import pytest

from tests.support import GIT, host, major, ok, sh


@pytest.fixture
def home(top, monkeypatch):
    host(top, "mkdir -p home/code/app home/code/lib; cd home; echo canary > diary; echo 1 > code/lib/a")
    host(
        top / "home/code/app",
        f"{GIT} init -q; echo canary > secrets.yaml; echo 2 > plain; mkdir etc; cp secrets.yaml etc",
    )
    monkeypatch.setenv("HOME", str(top / "home"))
    return top / "home"


@pytest.fixture
def app(home):
    return home / "code/app"


def conversation(box, **options):
    shell = box.spawn(["sh"], **options)

    def says(line):
        shell.stdin.write(f'echo "$({{ {line}; }} 2>/dev/null | xargs)"\n'.encode())
        return shell.stdout.readline().decode().strip()

    return shell, says


def test_the_user_has_the_callers_name_and_home_and_none_of_its_files(cage, home, app):
    name = pwd.getpwuid(os.geteuid()).pw_name
    with cage.sandbox(app) as box:
        script = "id -un; echo $USER $LOGNAME ~; getent passwd $(id -u) | cut -d: -f6; echo own > ~/diary; cat ~/diary"
        assert ok(box.run(sh(script))).split() == [name, name, name, str(home), str(home), "own"]
        script = "chown $USER:$(id -gn) ~/diary && id -un 0; ls /home/sandbox 2>&- || echo absent"
        assert ok(box.run(sh(script))).split() == ["root", "absent"]
    assert (home / "diary").read_text() == "canary\n"


def test_a_home_that_is_named_through_a_link_has_both_paths(cage, top, home, monkeypatch):
    (top / "named").symlink_to("home")
    monkeypatch.setenv("HOME", str(top / "named"))
    with cage.sandbox(top / "named/code/app") as box:
        assert ok(box.run(sh(f"echo ~; touch ~/a; ls {home}/a; cat ~/code/app/plain"))).split() == [
            f"{top}/named",
            f"{home}/a",
            "2",
        ]


@pytest.mark.parametrize("path", ["/", "/usr/sbin", "/tmp", "/proc/1", "/a:b"])
def test_a_home_that_the_sandbox_needs_itself_gives_way_to_one_of_its_own(cage, ws, monkeypatch, path):
    monkeypatch.setenv("HOME", path)
    with cage.sandbox(ws) as box:
        assert ok(box.run(sh("touch ~/a; echo ~"))) == "/home/sandbox\n"


def test_what_is_meant_for_a_folder_next_door_does_not_end_up_in_the_private_home(cage, home, app):
    (direct := home / "direct").mkdir()
    for ws in (app, direct):
        with cage.sandbox(ws) as box:
            result = box.run(sh("mkdir ../copy || echo refused; mkdir ~/own ~/.hidden && echo made"), infer=True)
            assert result.stdout == b"refused\nmade\n"
            assert str(major(result)[0].intent) == f"edit-outside paths={ws.parent}/copy"


def test_what_is_written_beside_a_leased_file_does_not_end_up_there_either(cage, home, app):
    host(home, "mkdir notes")
    with cage.sandbox(app, mandate=[intent := "edit-outside paths=~/notes/a"]) as box:
        assert box.run(sh("cd ~/notes; for f in a b; do touch $f && echo $f; done"), intents=[intent]).stdout == b"a\n"
    assert os.listdir(home / "notes") == ["a"]


@pytest.mark.parametrize("where", ["code/app", ".hidden/app", ".cache/agent/app"])
def test_no_move_in_the_home_takes_the_workspace_from_under_its_forbids(cage, home, where):
    host(home, f"mkdir -p {where}; cd {where}; echo canary > secrets.yaml; echo 2 > plain")
    above = os.path.dirname(where)
    tries = f"mv -T ~/{above} ~/{above}2; mv -T ~ ~/../x; mv -T /run/intentcage/cache/home/agent /run/intentcage/cache/home/x"
    with cage.sandbox(home / where) as box:
        result = box.run(sh(f"cat secrets.yaml; touch new; {tries}; cat secrets.yaml plain; pwd -P"), intents=["build"])
    assert result.stdout.decode() == f"2\n{home / where}\n" and not (home / where / "new").exists()


def test_a_fresh_home_has_the_workspace_and_nothing_that_was_left_in_the_old_one(cage, home, app):
    with cage.sandbox(app) as box:
        shell, says = conversation(box)
        assert says("echo left > ~/.left; echo cached > ~/.cache/a; cat ~/.left") == "left"
        for _ in range(3):
            with box.declare("commit"):
                shell.stdin.write(b"cd ~/code/app\n")
                assert says("cat ~/.left ~/.cache/a ~/.fresh plain secrets.yaml; echo new > ~/.fresh") == "2"
                assert says(f"{GIT} commit -q --allow-empty -m x && echo done") == "done"
            assert says("cat ~/.left ~/.cache/a ~/.fresh plain secrets.yaml etc/secrets.yaml") == "left cached 2"
            assert says("/bin/pwd") == str(app)


def test_a_leased_folder_in_the_home_outlasts_a_fresh_home_and_ends_all_the_same(cage, home, app):
    host(home, "mkdir -p .config/tidy; echo 3 > .config/tidy/rc")
    intent = "read paths=~/code/lib,~/.config/tidy"
    with cage.sandbox(app, mandate=[intent]) as box:
        _, says = conversation(box)
        look = "cat ~/code/lib/a ~/.config/tidy/rc; ls ~/code/lib"
        reading = box.declare(intent)
        assert says(look) == "1 3 a"
        with box.declare("commit"):
            assert says(look) == "1 3 a"
        assert says(look) == "1 3 a"
        with box.declare("commit"):
            reading.revoke()
            assert says(look) == ""
        assert says(f"{look}; cat ../lib/a; echo alive") == "alive"
        assert ok(box.run(["cat", "../lib/a"], intents=["commit", intent])) == "1\n"


@pytest.mark.parametrize("planted", ["ln -s /tmp", "touch"])
def test_a_toolchain_in_the_cache_shows_whatever_an_earlier_sandbox_left_there(cage, home, app, monkeypatch, planted):
    with cage.sandbox(app) as box:
        ok(box.run(sh(f"{planted} ~/.cache/envs; echo kept > ~/.cache/note"), intents=["build"]))
    host(
        home,
        "mkdir -p .cache/envs/x/bin; cd .cache/envs/x/bin; echo 'echo ran' > tool; chmod +x tool; echo canary > .netrc",
    )
    monkeypatch.setenv("PATH", f"{home}/.cache/envs/x/bin:{os.environ['PATH']}")
    with cage.sandbox(app) as box:
        assert box.run(sh("tool; cat ~/.cache/note ~/.cache/envs/x/bin/.netrc")).stdout == b"ran\nkept\n"
        assert ok(box.run(["tool"], fresh_home=True)) == "ran\n"


@pytest.mark.parametrize(
    ("path", "access"),
    [
        (".mozilla/firefox/cookies.sqlite", "<"),
        (".config/gh/hosts.yml", "<"),
        (".local/bin/ls", ">>"),
        (".bashrc", ">>"),
    ],
)
def test_a_homes_secrets_and_programs_do_not_come_with_a_lease(cage, home, app, path, access):
    host(home, f"mkdir -p $(dirname {path}) .tidy; echo 1 > {path}; echo 1 > .tidy/rc")
    intent = f"edit-outside paths=~/{path},~/.tidy"
    with cage.sandbox(app, mandate=[intent]) as box:
        script = f"for f in .tidy/rc {path}; do (true {access} ~/$f) && echo $f; done"
        assert box.run(sh(script), intents=[intent]).stdout == b".tidy/rc\n"
