"""A home is no workspace, and what Python would run at every start is named."""

import pytest

from intentcage.client import IntentcageError
from tests.support import ok, sh

SITE = ".venv/lib/python3.11/site-packages"


def test_a_home_or_a_folder_above_one_is_refused_as_a_workspace(cage, top, monkeypatch):
    (project := top / "people/me/project").mkdir(parents=True)
    (top / "link").symlink_to(project.parent)
    monkeypatch.setenv("HOME", str(project.parent))
    for folder, what in {
        project.parent: "is a home folder",
        top / "link": "is a home folder",
        top / "people": "holds home folders",
        "/home": "holds home folders",
        "/": "holds home folders",
    }.items():
        with pytest.raises(IntentcageError, match=f"{what}.*Go into the project's own folder"):
            cage.sandbox(folder)
    with cage.sandbox(project) as box:
        ok(box.run(["true"]))


def test_a_new_startup_file_of_python_is_named_in_the_result(box, ws, cli):
    script = f"mkdir -p {SITE}/a; cd {SITE}; touch plain.py a/weights.pth hook.pth x; mv x sitecustomize.py"
    result = box.run(sh(script), intents=["install"])
    assert (ok(result), result.startup_files) == ("", [f"{ws}/{SITE}/hook.pth", f"{ws}/{SITE}/sitecustomize.py"])
    assert box.run(["touch", f"{SITE}/denied.pth"]).startup_files == []
    assert box.run(sh(f"cd {SITE}; cat *.pth; rm hook.pth"), intents=["install"]).startup_files == []
    told = cli("run", "-i", "install", "--", "touch", f"{SITE}/b.pth").stderr
    assert "b.pth, which Python runs at every start" in told
