"""Libraries that the caller has installed outside any toolchain: with `pip install --user`, and Ruby's gems.

The programs that came with them are on the PATH, and do not start without them.
"""

import glob
import os
import re
import shutil

from intentcage.client.packages.found import Found

_USER_SITE = re.compile(r"lib/python3\.[0-9]{1,2}t?/site-packages")
# RubyGems may keep a login beside these.
_OF_GEMS = ("bin", "bundler", "extensions", "gems", "plugins", "specifications")
_DEBIANS_GEMS = "/var/lib/gems"


def _python(found: Found) -> None:
    """Each follows the sandbox's own folder of that kind, so a virtualenv leaves out both."""
    base = found.environ.get("PYTHONUSERBASE") or f"{found.home}/.local"
    if os.path.isabs(base) and not found.environ.get("PYTHONNOUSERSITE"):
        for name in filter(_USER_SITE.fullmatch, glob.glob("lib/python*/site-packages", root_dir=base)):
            found.trees.append(folder := os.path.normpath(f"{base}/{name}"))
            found.add_file(f".local/{name}/callers-own.pth", f"import site; site.addsitedir({folder!a})")


def _ruby(found: Found) -> None:
    if not (ruby := shutil.which("ruby", path=found.environ.get("PATH", ""))):
        return
    data_home = found.environ.get("XDG_DATA_HOME") or f"{found.home}/.local/share"
    own = f"{found.home}/.gem" if os.path.exists(f"{found.home}/.gem") else f"{data_home}/gem"
    versions = glob.glob("[0-9]*", root_dir=os.path.dirname(os.path.realpath(ruby)) + "/../lib/ruby")
    users = [folder for version in versions if os.path.isdir(folder := f"{own}/ruby/{version}")]
    # A list that ends in a colon is followed by Ruby's usual folders.
    path = found.environ.get("GEM_PATH", ":")
    path = ":".join([*filter(None, path.split(":")), *users, ""]) if path.endswith(":") else path
    gem_home = found.environ.get("GEM_HOME", "")
    if (gem_home + "/").startswith(found.workspace + "/"):
        found.env["GEM_HOME"] = gem_home
    elif gem_home:  # it is read-only, so new gems go to the sandbox's cache
        path = f"{gem_home}:{path}"
    else:  # it would have stood for the system's folder
        path = path.rstrip(":") + ":"
    found.env["GEM_PATH"] = path
    for folder in filter(os.path.isabs, path.split(":")):
        found.trees += [os.path.normpath(f"{folder}/{part}") for part in _OF_GEMS]
    found.trees.append(_DEBIANS_GEMS)


def read(found: Found) -> None:
    _python(found)
    _ruby(found)
