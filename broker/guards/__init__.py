"""Checks that go beyond a path and a lease: into a file, or at the program that asks. guard.py has their interface."""
