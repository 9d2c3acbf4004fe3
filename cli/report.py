"""Tells the person, on standard error, what was denied and what was cut off."""

from collections.abc import Iterator

from intentcage.client import Denial, Result
from intentcage.protocol.log.words import in_image
from intentcage.protocol.messages import NOT_APPROVED, TIMED_OUT, Cause, Fate
from intentcage.protocol.words import advice, listed, printable

MOST_LINES = 8


def _worth_telling(result: Result) -> list[Denial]:
    denials = [denial for denial in result.denials if not denial.minor]
    # One line for each thing to ask for: `commit` answers many denials.
    return list({str(denial.intent or denial.hint): denial for denial in reversed(denials)}.values())[::-1]


def lines(result: Result, *, advise: bool = True) -> Iterator[str]:
    denials = _worth_telling(result)
    ruled_out = any(end.cause is Cause.LABELS for end in result.lease_ends)  # then asking again would not help
    for denial in denials[:MOST_LINES]:
        in_vain = ruled_out and denial.access == "connect" and denial.intent
        ending = advice(denial.intent.message() if denial.intent else None)
        yield denial.hint if advise and not in_vain else denial.hint.removesuffix(ending)
    if len(denials) > MOST_LINES:
        yield f"and {len(denials) - MOST_LINES + result.denials_omitted} more denials. --log FILE keeps them all."
    yield from (f"{note}." for note in result.notes)
    for end in result.lease_ends:
        if end.cause is Cause.DEADLINE and (end.holders or denials or result.exit_code == TIMED_OUT):
            yield f"the lease for {end.intent} reached its deadline while the command ran."
        if end.reason:
            would_ask = end.cause is Cause.LABELS and end.reason.endswith(NOT_APPROVED)
            remedy = " To be asked for approval instead, add --label private." if would_ask else ""
            yield f"the lease for {end.intent} was ended. {end.reason}.{remedy}"
        for holder in end.holders[:MOST_LINES] if end.cause is not Cause.SANDBOX_ENDED else ():
            yield f"{'killed' if holder.fate is Fate.KILLED else 'cut off'} {holder.program}: {holder.reason}."
        if end.left_behind:
            more = len(end.left_behind) - MOST_LINES
            names = ", ".join(end.left_behind[:MOST_LINES]) + (f" and {more} more" if more > 0 else "")
            yield f"the lease for {end.intent} left {names} behind."
    if result.image_changes:
        yield f"{in_image(result.image_changes)}."
    for path in result.startup_files[:MOST_LINES]:
        yield f"installed {path}, which Python runs at every start."
    named = {holder.program for end in result.lease_ends for holder in end.holders}
    if running := [program for program in dict.fromkeys(result.still_running) if program not in named]:
        yield f"cut off {', '.join(running[:MOST_LINES])}: still running when the command's leases ended."
    if result.still_running:
        yield "to leave a server running with its leases, use --sandbox NAME --detach."
    if result.killed and not any(holder.reason in result.killed for end in result.lease_ends for holder in end.holders):
        yield f"the command was killed: {result.killed}."
    for limit in result.limits:
        if limit != result.killed:
            yield f"{limit}."


def way_back(result: Result, command: str) -> Iterator[str]:
    """For a step that changed what nobody foresaw, or was cut off in the middle of its changes."""
    if result.unforeseen:
        names = printable(listed(result.unforeseen, MOST_LINES))
        yield f"it also changed what the command line does not name: {names}."
        yield f"to undo the command: intentcage undo --command {command}"
    in_good_order = (Cause.COMMAND_ENDED, Cause.REVOKED, Cause.CLOSED)  # an agent revokes its own leases
    cut_off = any(end.holders or end.reason or end.cause not in in_good_order for end in result.lease_ends)
    if result.changes and (cut_off or result.killed):
        count = len(result.changes) + result.changes_omitted
        paths = "1 path" if count == 1 else f"{count} paths"
        yield f"it was cut off after changing {paths}. To put that back: intentcage undo --command {command}"
