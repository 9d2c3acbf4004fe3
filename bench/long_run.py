"""Runs a scripted agent for long, and shows what intentcage holds meanwhile: python -m bench.long_run [COMMANDS]."""

import argparse
import contextlib
import subprocess
import time

from bench.figures import scratch_as_users_do
from tests import census, support
from tests.agents.world import KEY, World

ROUNDS = 8
# Each turn asks the model and runs a command that reads, writes or is denied. Each tenth also writes a file itself.
AGENT = """
for round in $(seq {rounds}); do
  for turn in $(seq {turns}); do
    curl -fsS -o /dev/null http://host.internal:{port}/model || exit
    case $((turn % 4)) in
      0) bash -c "echo $round $turn >> notes-$((turn % 20)).txt" || exit ;;
      1) bash -c 'git status --short | wc -l' >/dev/null || exit ;;
      2) sh -c 'cat .env' 2>/dev/null && exit 1 ;;
      3) bash -c 'python3 -c "print(1)"' >/dev/null || exit ;;
    esac
    [ $((turn % 10)) != 0 ] || echo "$round $turn" > own.txt || exit
  done
  echo; read _
done
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="?", type=int, default=2000)
    turns = parser.parse_args().commands // ROUNDS
    with scratch_as_users_do() as top:
        support.host(top, f"mkdir ws; cd ws; {support.GIT} init -q; echo A=secret > .env")
        with contextlib.closing(World(top / "home")) as world:
            world.pages["/model"] = b"an answer"
            script = AGENT.format(rounds=ROUNDS, turns=turns, port=world.port)
            options = "--log", top / "log", "--model-api", f"{world.url},KEY"
            words = *world.enter, "intentcage", "agent", *options, "--", "sh", "-c", script
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            with subprocess.Popen(words, cwd=top / "ws", env=world.env | {"KEY": KEY}, **pipes) as agent:
                print("| commands | seconds | MB | processes | descriptors | threads |\n" + "| --- " * 6 + "|")
                for number in range(1, ROUNDS + 1):
                    began = time.monotonic()
                    assert agent.stdout.readline(), "the agent has ended"
                    seconds = time.monotonic() - began
                    held = census.at_rest(lambda: census.held(census.family(agent.pid)), 1)
                    size = census.megabytes(census.family(agent.pid))
                    cells = f"{number * turns:,}", f"{seconds:.0f}", f"{size:.0f}", *held[:3]
                    print("|", " | ".join(map(str, cells)), "|", flush=True)
                    agent.stdin.write(b"\n")


if __name__ == "__main__":
    main()
