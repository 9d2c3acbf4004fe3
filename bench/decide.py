"""Times a decision with 1,000 rules against one with 10, and fails above twice: python -m bench.decide"""

import random
import sys
import time

from intentcage.policy.decide import Policy, decide
from intentcage.policy.files.load import load
from intentcage.policy.intents import grant
from intentcage.policy.leases import LeaseScope
from intentcage.policy.places import IMAGINED
from intentcage.policy.rules import Access

SHAPES = {
    "exact paths": ["src/{}/config.yaml"],
    "**/name": ["**/{}"],
    "**/*.ending": ["**/*.{}"],
    "**/beginning*": ["**/{}*"],
    "**/*middle*": ["**/*{}*"],
    "stars in folders": ["src/*/{}-*/**"],
}
SHAPES["all of those"] = [shape for shapes in SHAPES.values() for shape in shapes]
ROUNDS = 7


def word(chance):
    return "".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=chance.randint(4, 10)))


def prepared(count, shapes, folders):
    """Half of the rules are forbids and half are intents, of which three have a lease. Some paths meet each kind."""
    chance = random.Random(count)
    texts = [shapes[n // 2 % len(shapes)].format(word(chance)) for n in range(count)]
    tables = [
        f'[forbid.r{n}]\nread = ["{text}"]' if n % 2 else f'[intent.r{n}]\nwrite = ["{text}", "out/**"]'
        for n, text in enumerate(texts)
    ]
    rules = load("\n".join(["version = 1", *tables]).encode(), "bench")
    leases = [LeaseScope(f"r{n}", grant(rules, IMAGINED, f"r{n}", {}, "", with_command=False), n) for n in (0, 2, 4)]
    chance = random.Random(0)
    places = [f"{chance.choice(['src', 'out', 'tests'])}/{word(chance)}/{word(chance)}" for _ in range(folders)]
    paths = [f"{places[n % folders]}/{word(chance)}.py" for n in range(3000)]
    paths[::10] = [chance.choice(texts).replace("**", "lib").replace("*", "x") for _ in paths[::10]]
    asked = [(chance.choice([Access.READ, Access.WRITE]), b"/workspace/" + path.encode()) for path in paths]
    policy = Policy(rules, IMAGINED)

    def microseconds():
        began = time.process_time()
        for access, path in asked:
            decide(policy, access, path, leases)
        return (time.process_time() - began) / len(asked) * 1e6

    return microseconds


def main():
    worst = 0
    print(f"{'patterns':18}{'folders':>10}{'10 rules':>12}{'1,000 rules':>14}{'ratio':>8}")
    for name, shapes in SHAPES.items():
        for folders, kind in ((50, "known"), (3000, "new")):  # the matcher remembers 1,024
            runs = [prepared(count, shapes, folders) for count in (10, 1000)]
            few, many = map(min, zip(*([run() for run in runs] for _ in range(ROUNDS)), strict=True))
            worst = max(worst, many / few)
            print(f"{name:18}{kind:>10}{few:9.1f} µs{many:11.1f} µs{many / few:8.2f}", flush=True)
    return worst > 2


if __name__ == "__main__":
    sys.exit(main())
