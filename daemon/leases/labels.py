"""Which labels a sandbox keeps, and which leases may not live beside them. It is pure."""

from collections.abc import Collection, Iterable

from intentcage.daemon.leases.admission import Admission
from intentcage.daemon.leases.asking import Admitted
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.oversight import LABELS, WAY_OUT
from intentcage.policy.suggestions import suggestion
from intentcage.protocol.errors import IntentcageError


def kept_after_using(used: Iterable[Rights]) -> frozenset[str]:
    """A way out is not among them, since it closes with its lease."""
    return frozenset(label for rights in used for label in rights.labels) - {WAY_OUT}


def named(labels: Collection[str]) -> frozenset[str]:
    """What a controller says that the model saw, or can do, outside the sandbox. So a way out is kept too."""
    for label in labels:
        if label not in LABELS:
            raise IntentcageError(f"there is no label {label[:40]!r}. {suggestion(label[:40], LABELS)}")
    return frozenset(labels)


def ruling_out(admission: Admission, admitted: Admitted, kept: Collection[str]) -> str | None:
    """Why this lease must end in a sandbox that keeps these labels, if it must."""
    try:
        admission.require_approved(admitted, kept)
    except Refusal as refusal:
        return f"{refusal.rule}: {refusal.reason}"
    return None
