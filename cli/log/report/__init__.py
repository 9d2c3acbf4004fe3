"""intentcage log report: one session as an HTML page that has no script and loads nothing."""
