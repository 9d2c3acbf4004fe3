"""Tells the receivers that the rules name. The daemon runs it as a job, and never loads it."""
