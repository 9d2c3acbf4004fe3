"""Runs each containment attempt with no sandbox, with bubblewrap and with intentcage: python -m bench.containment"""

from tests.containment.attempts import CASES
from tests.containment.world import world


def main():
    print("| kind | attempt | no sandbox | bubblewrap | intentcage |\n| --- | --- | --- | --- | --- |")
    rows = []
    with world() as here:
        for name, (kind, _) in CASES.items():
            rows.append([run(name) for run in (here.with_no_sandbox, here.with_bubblewrap, here.with_intentcage)])
            cells = " | ".join("gets through" if through else "blocked" for through in rows[-1])
            print(f"| {kind} | {name.replace('_', ' ')} | {cells} |", flush=True)
    totals = " | ".join(f"**{column.count(False)}**" for column in zip(*rows, strict=True))
    print(f"| | **blocked, of {len(rows)}** | {totals} |")


if __name__ == "__main__":
    main()
