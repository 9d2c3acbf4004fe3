"""The daemon's counters and gauges in Prometheus's text format."""

from collections.abc import Iterator, Mapping

from intentcage.daemon.log.counts import COUNTERS
from intentcage.daemon.log.log import Log
from intentcage.protocol.log.words import safe
from intentcage.protocol.oversight import SandboxState

Samples = Mapping[tuple[str, ...], int]


def _escaped(value: str) -> str:
    return safe(value).replace("\\", "\\\\").replace('"', '\\"')


def _family(name: str, about: str, samples: Samples, labels: tuple[str, ...] = ()) -> Iterator[str]:
    yield f"# HELP intentcage_{name} {about}\n"
    yield f"# TYPE intentcage_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for values, number in sorted((samples if samples or labels else {(): 0}).items()):
        pairs = ",".join(f'{label}="{_escaped(value)}"' for label, value in zip(labels, values, strict=True))
        yield f"intentcage_{name}{{{pairs}}} {number}\n" if pairs else f"intentcage_{name} {number}\n"


def render(log: Log, sandboxes: list[SandboxState]) -> str:
    lines: list[str] = []
    for name, about, number in (
        ("sandboxes", "Live sandboxes.", len(sandboxes)),
        ("sandboxes_frozen", "Sandboxes that are frozen.", sum(box.frozen for box in sandboxes)),
        ("commands", "Running commands.", sum(len(box.commands) for box in sandboxes)),
        ("memory_bytes", "Memory that the sandboxes use.", sum(box.memory for box in sandboxes)),
        ("log_followers", "Followers of the log on the socket.", len(log.followers)),
    ):
        lines += _family(name, about, {(): number})
    intents = [lease.intent.name for box in sandboxes for lease in box.leases]
    lines += _family("leases", "Live leases.", {(name,): intents.count(name) for name in set(intents)}, ("intent",))
    for name, (labels, about) in COUNTERS.items():
        samples = {key[1:]: number for key, number in log.counts.series.items() if key[0] == name}
        lines += _family(f"{name}_total", about, samples, labels)
    lost: Samples = {(sink,): number for sink, number in log.lost().items()}
    lines += _family("log_lost_records_total", "Records that did not reach where they were sent.", lost, ("sink",))
    return "".join(lines)
