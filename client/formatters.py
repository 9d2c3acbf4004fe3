"""Finds the caller's own settings of formatters and linters. Without them those would change files in other ways."""

import os
from collections.abc import Iterator

from intentcage.client.packages.found import Found, text_of

# Tools look for these in the config folder or the home, if a project has none.
_IN_CONFIG_HOME = """ruff/ruff.toml ruff/.ruff.toml ruff/pyproject.toml black pycodestyle mypy/config pylintrc
    yapf/style rustfmt/rustfmt.toml rustfmt/.rustfmt.toml shellcheckrc"""
_IN_HOME = ".mypy.ini .pylintrc .rustfmt.toml rustfmt.toml .shellcheckrc .golangci.yml .golangci.yaml"
# And for these in each folder above the project.
_ABOVE = """.editorconfig ruff.toml .ruff.toml .isort.cfg .style.yapf rustfmt.toml .rustfmt.toml clippy.toml
    .clang-format .clang-tidy .prettierrc .prettierrc.json .prettierrc.yaml .prettierrc.yml"""


def _above(workspace: str, home: str) -> Iterator[str]:
    """A folder above may have been a workspace itself, so a link counts only in the home."""
    folder = os.path.realpath(workspace)
    while (folder := os.path.dirname(folder)) != "/":
        for path in (f"{folder}/{name}" for name in _ABOVE.split()):
            if os.path.isfile(path) and (folder == os.path.realpath(home) or not os.path.islink(path)):
                yield path


def read(found: Found, workspace: str) -> None:
    for folder, inside, names in ((found.config_home, ".config/", _IN_CONFIG_HOME), (found.home, "", _IN_HOME)):
        for name in names.split():
            found.add_file(inside + name, text_of(f"{folder}/{name}"))
    found.trees += _above(workspace, found.home)
