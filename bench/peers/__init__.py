"""Runs the same work with no sandbox, in intentcage and in its peers: python -m bench.peers"""
