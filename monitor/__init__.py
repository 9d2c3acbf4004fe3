"""All that runs as root. It starts the daemon without root's rights, and then answers that daemon's requests.

Read requests.py first: it lists all that can be asked, and what is checked. Then main.py.
"""
