"""A copy of intentcage and its tests that a plain user can run: the checkout and its virtualenv may be closed to one."""

import shutil
import subprocess
from importlib import metadata, util
from pathlib import Path

from packaging.requirements import Requirement

from tests.support import NOBODY, PYTHON, ROOT, SYSTEM_PATH

INTENTCAGE = [PYTHON, "-P", "-m", "intentcage.cli"]
WARNING = "intentcage: memory and CPU are not limited: no systemd runs for this user. See intentcage doctor.\n"


def _needed(name, found):
    distribution = metadata.distribution(name)
    if distribution.name not in found:
        found[distribution.name] = distribution
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                _needed(requirement.name, found)
    return found


class PlainUser:
    def __init__(self, folder):
        self.folder, self.packages = folder, folder / "packages"
        distributions = {}
        for name in ("intentcage", "pytest", "pytest-timeout", "hypothesis"):
            _needed(name, distributions)
        self.packages.mkdir()
        for distribution in distributions.values():
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__", "intentcage"}:
                if (source := Path(distribution.locate_file(name))).exists():
                    (shutil.copytree if source.is_dir() else shutil.copy2)(source, self.packages / name)
        for marker in ROOT.glob("*/py.typed"):
            (source,) = util.find_spec(f"intentcage.{marker.parent.name}").submodule_search_locations
            shutil.copytree(source, self.packages / "intentcage" / marker.parent.name)
        shutil.copytree(ROOT / "tests", folder / "tests")
        subprocess.run([PYTHON, "-m", "compileall", "-q", self.packages / "intentcage"], check=True)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)

    def keywords(self, uid=NOBODY, groups=(), **env):
        """For subprocess. The folder named for systemd's socket is empty, so that no test reaches a real one."""
        env = {
            "PATH": SYSTEM_PATH,
            "LANG": "C.UTF-8",
            "PYTHONPATH": f"{self.packages}:{self.folder}",
            "XDG_RUNTIME_DIR": str(self.folder),
            **env,
        }
        return {"user": uid, "group": uid, "extra_groups": list(groups), "env": env}

    def run(self, command, cwd, *, uid=NOBODY, groups=(), env=(), **keywords):
        keywords = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, **keywords}
        return subprocess.run(list(map(str, command)), cwd=cwd, **self.keywords(uid, groups, **dict(env)), **keywords)
