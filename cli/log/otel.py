"""intentcage log export: a span for each command and each lease, sent through OpenTelemetry's SDK.

Ids come from the records, so a span that is sent twice is the same span.
"""

import hashlib
import logging
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from intentcage.cli.log.selection import Selection
from intentcage.cli.say import say
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import counted, rights_words, safe
from intentcage.protocol.messages import TRACEPARENT
from intentcage.protocol.people import user_name

try:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.sdk.trace.id_generator import IdGenerator
except ImportError:
    raise IntentcageError("log export needs the extra otel: pip install '.[otel]'") from None

_BATCH = 256
_MOST_EVENTS = 128


def _id(size: int, *parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:size])


class _Ids(IdGenerator):  # type: ignore[misc]
    """It gives those that it was last told."""

    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


def _attributes(begun: LoggedRecord, end: LoggedRecord) -> tuple[str, dict[str, Any]]:
    found: dict[str, Any] = {"intentcage.sandbox": begun.sandbox, "intentcage.command": begun.text("command")}
    found |= {"session.id": begun.text("session"), "user.name": user_name(begun.uid)}
    if isinstance(it := begun.record, r.IntentGranted):
        found |= {"intentcage.lease": it.lease, "intentcage.why": it.why, "intentcage.cause": end.text("cause")}
        return f"lease {it.intent}", found | {"intentcage.rights": safe(rights_words(it.rights), 4096)}
    assert isinstance(it, r.CommandStarted)
    found |= {"process.command_line": safe(shlex.join(it.argv), 4096), "process.pid": it.pid}
    found |= {"process.exit.code": end.fields.get("exit_code"), "intentcage.denials": end.fields.get("denials")}
    return f"run {safe(os.path.basename(''.join(it.argv[:1])), 80)}", found


class _Spans:
    def __init__(self) -> None:
        self._ids = _Ids()
        self._made = InMemorySpanExporter()
        resource = Resource.create({} if os.environ.get("OTEL_SERVICE_NAME") else {"service.name": "intentcage"})
        provider = TracerProvider(resource=resource, id_generator=self._ids)
        provider.add_span_processor(SimpleSpanProcessor(self._made))
        self._tracer = provider.get_tracer("intentcage")
        self._exporter = OTLPSpanExporter()
        self._begun: dict[str | None, dict[str, LoggedRecord]] = {}
        self._denials: dict[tuple[str | None, str], list[LoggedRecord]] = {}
        self._unsent = 0
        self.sent = 0

    def take(self, entry: LoggedRecord, *, sending: bool) -> None:
        begun = self._begun.setdefault(entry.sandbox, {})
        ended: list[str] = []
        match it := entry.record:
            case r.CommandStarted() | r.IntentGranted():
                begun[it.lease if isinstance(it, r.IntentGranted) else it.command] = entry
            case r.Call(verdict="deny", minor=False) if it.command in begun:
                denials = self._denials.setdefault((entry.sandbox, it.command), [])
                denials += [entry] if len(denials) < _MOST_EVENTS else []
            case r.CommandEnded() | r.LeaseEnded():
                ended = [it.lease if isinstance(it, r.LeaseEnded) else it.command]
            case r.SandboxEnded():
                ended = list(self._begun.pop(entry.sandbox))
        for id in [id for id in ended if id in begun]:
            denials = self._denials.pop((entry.sandbox, id), [])
            if sending:
                self._make(id, begun, entry, denials)
            del begun[id]

    def _make(self, id: str, begun: dict[str, LoggedRecord], end: LoggedRecord, denials: list[LoggedRecord]) -> None:
        """A lease of one command's lies under that command. With no trace given, a session is one."""
        first = begun[id]
        above = None if (command := first.text("command")) == id else command
        given = begun.get(above or "", first).text("trace") or ""
        self._ids.trace_id, parent, flags = _id(16, first.uid, first.text("session") or first.sandbox), 0, 1
        if re.match(TRACEPARENT, given):
            self._ids.trace_id, parent, flags = (int(part, 16) for part in given.split("-")[1:])
        self._ids.span_id = _id(8, first.sandbox, id)
        parent = _id(8, first.sandbox, above) if above else parent
        context = trace.SpanContext(self._ids.trace_id, parent, True, trace.TraceFlags(flags))
        name, attributes = _attributes(first, end)
        span = self._tracer.start_span(
            name,
            trace.set_span_in_context(trace.NonRecordingSpan(context)),
            attributes={key: value for key, value in attributes.items() if value is not None},
            start_time=round(first.time * 1e9),
        )
        for each in denials:
            told = {f"intentcage.{key}": safe(each.text(key) or "") for key in ("access", "target", "rule", "reason")}
            span.add_event("denied", told, round(each.time * 1e9))
        if end.fields.get("exit_code"):
            span.set_status(trace.StatusCode.ERROR, end.text("killed"))
        span.end(round(end.time * 1e9))
        self._unsent += 1
        if self._unsent >= _BATCH:
            self.send()

    def send(self) -> None:
        spans: Sequence[ReadableSpan] = self._made.get_finished_spans()
        if spans and self._exporter.export(spans) is not SpanExportResult.SUCCESS:
            raise IntentcageError(
                f"the receiver did not take the spans, after {self.sent} were sent. "
                "OTEL_EXPORTER_OTLP_ENDPOINT names it. To send the rest later, use --since."
            )
        self._made.clear()
        self._unsent = 0
        self.sent += len(spans)


def export(source: Iterable[LoggedRecord | None], wanted: Selection, *, with_past: bool) -> int:
    """A None in `source` means that this is all for now. A span is sent if it ends in the chosen time."""
    logging.basicConfig(format="intentcage: %(message)s", level=logging.ERROR)
    spans = _Spans()
    sending = with_past
    for entry in source:
        if entry is None:
            spans.send()
            sending = True
        elif entry.sandbox and wanted.is_of_its_sandboxes(entry):
            spans.take(entry, sending=sending and wanted.is_in_time(entry.time))
    spans.send()
    say(f"sent {counted(spans.sent, 'span')}.")
    return 0
