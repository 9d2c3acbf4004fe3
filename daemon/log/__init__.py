"""The decision log and its sinks: files, followers, the journal and the counters."""
