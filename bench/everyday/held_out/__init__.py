"""The cases that must not be read, or run in a sandbox, while the rules are being changed."""

from bench.everyday.held_out import compiled, git, node, python, shell

PROJECTS = [*shell.PROJECTS, *git.PROJECTS, *python.PROJECTS, *node.PROJECTS, *compiled.PROJECTS]
