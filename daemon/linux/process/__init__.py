"""The daemon's own processes (launchers, PID 1, brokers), and a command's start."""
