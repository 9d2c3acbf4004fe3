"""intentcage agent: a whole coding agent in one sandbox, and its tools in a narrower one."""
