"""intentcage run --trial-rules: sends the rules along, and tells what they would have changed."""

import contextlib
import os
import threading
from collections.abc import Iterator

from intentcage.cli.report import MOST_LINES
from intentcage.client import Client, IntentcageError, Sandbox
from intentcage.daemon import rules_file
from intentcage.policy.files import show
from intentcage.policy.oversight import Person
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord, typed
from intentcage.protocol.log.words import counted, words
from intentcage.protocol.messages import LARGEST_TRIAL, TrialRules

_MOST_KEPT = 100_000
_LAST_SECONDS = 5


class Trying:
    """It follows the log from before the sandbox is made."""

    def __init__(self, cage: Client, path: str) -> None:
        try:
            rules = rules_file.read(path).for_caller(Person(os.geteuid(), frozenset({os.getegid(), *os.getgroups()})))
        except ValueError as problem:
            raise IntentcageError(f"--trial-rules: {problem}") from None
        if len(text := show.render(rules)) > LARGEST_TRIAL:
            raise IntentcageError(
                f"--trial-rules takes rules of {LARGEST_TRIAL >> 20} MiB. Give larger ones to a daemon."
            )
        self.rules = TrialRules(os.path.basename(path), text, show.origins(rules))
        self._seen: list[LoggedRecord] = []
        self._is_whole = True
        self._news = threading.Condition()
        self._batches = cage.follow()
        next(self._batches)
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        with contextlib.suppress(IntentcageError):
            for batch in self._batches:
                wanted = [typed(x) for x in batch.records if x["event"].startswith(("trial.", "command.ended"))]
                with self._news:
                    self._is_whole &= not batch.dropped and len(self._seen) < _MOST_KEPT
                    self._seen += [
                        x for x in wanted if len(self._seen) < _MOST_KEPT or x.fields["event"] == "command.ended"
                    ]
                    self._news.notify()

    def lines(self, box: Sandbox, command: str) -> Iterator[str]:
        def ours() -> list[r.Record | None]:
            return [entry.record for entry in self._seen if entry.sandbox == box.id]

        with self._news:
            ended = self._news.wait_for(
                lambda: any(isinstance(it, r.CommandEnded) and it.command == command for it in ours()), _LAST_SECONDS
            )
            records = ours()
        found = [words(it).text.replace(f"{box.workspace}/", "") for it in records if isinstance(it, r.TrialDiffers)]
        yield from (f"{self.rules.file} {line.removesuffix('.')}." for line in found[:MOST_LINES])
        whole = "" if ended and self._is_whole else " at least"
        yield f"{self.rules.file} would have changed{whole} {counted(len(found), 'decision')}."
        for it in records:
            if isinstance(it, r.TrialStarted) and it.untried:
                yield f"it also differs in {', '.join(it.untried)}, which a trial does not judge."
