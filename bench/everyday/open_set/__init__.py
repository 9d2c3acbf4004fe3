"""The cases that may be read and run while the rules are being changed."""

from bench.everyday.open_set import compiled, git, node, python, shell

PROJECTS = [*shell.PROJECTS, *git.PROJECTS, *python.PROJECTS, *node.PROJECTS, *compiled.PROJECTS]
