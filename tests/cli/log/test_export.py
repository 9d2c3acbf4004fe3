"""The log for other programs: OCSF and OpenTelemetry."""

import functools
import json
import logging
import types

import jsonschema
import pytest
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema
from opentelemetry.sdk.trace import TracerProvider
from oteltest.sink import HttpSink

from intentcage.client import IntentcageError
from tests.cli.log.conftest import TRACE
from tests.relay.internet import internet
from tests.support import eventually, records


@pytest.fixture(autouse=True)
def tracing(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)  # the adapters' tests set it


@functools.cache
def validator(version, class_uid, *profiles):
    schemas = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=version))
    return jsonschema.Draft202012Validator(
        schemas.get_class_schema(schemas.lookup_class_name_from_uid(class_uid), list(profiles))
    )


@pytest.mark.root
def test_every_record_is_a_valid_event_of_ocsf(day, cli):
    events = list(map(json.loads, cli("log", "--format", "ocsf", env=day.env).stdout.splitlines()))
    assert [event["unmapped"] for event in events] == records(day.served.log)[: len(events)]
    assert {event["class_uid"] for event in events} == {0, 1001, 1003, 1007, 2004, 3005, 4001, 4002, 4003}
    for event in events:
        check = validator(event["metadata"]["version"], event["class_uid"], *event["metadata"]["profiles"])
        check.validate(event)
        assert not check.is_valid(event | {"activity_id": 77})
    moves = [(x["file"]["name"], x["file_result"]["name"]) for x in events if x["type_uid"] == 100105]
    assert ("old", "new") in moves
    assert 50_000 < max(event.get("traffic", {}).get("bytes_out", 0) for event in events) < 51_000


@pytest.mark.root
def test_a_receiver_gets_a_span_for_each_command_and_lease_under_the_clients_trace(day, cli, top):
    requests = []
    sink = HttpSink(
        types.SimpleNamespace(handle_trace=lambda request, _: requests.append(request)), logging.getLogger()
    )
    words = "log", "export", "--session", "fix"
    with internet(top):  # the receiver listens on every address
        refused = cli(*words, env=day.env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "0.2"})
        assert (refused.returncode, "did not take the spans" in refused.stderr) == (125, True)
        sink.start()
        try:
            eventually(lambda: sink.httpd)
            assert cli(*words, env=day.env).stderr == "intentcage: sent 10 spans.\n"
        finally:
            sink.stop()
    spans = [span for each in requests for span in each.resource_spans[0].scope_spans[0].spans]
    lease, command = [span for span in spans if span.trace_id.hex() == TRACE.split("-")[1]]
    assert (command.name, command.parent_span_id.hex()) == ("run sh", TRACE.split("-")[2])
    assert (lease.name, lease.parent_span_id) == ("lease edit", command.span_id)
    assert len({span.trace_id for span in spans}) == 2
    assert all(span.start_time_unix_nano < span.end_time_unix_nano for span in spans)
    assert [span.status.code for span in spans if span.events] == [2]


def test_a_client_passes_its_current_span_or_else_traceparent(box, log, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", TRACE)
    box.run(["true"])
    with TracerProvider().get_tracer("test").start_as_current_span("step") as span:
        box.declare("build")
    monkeypatch.setenv("TRACEPARENT", "nonsense")
    box.run(["true"])
    assert [record["trace"] for record in records(log, "command.started")] == [TRACE, None]
    assert f"{span.context.trace_id:032x}-{span.context.span_id:016x}" in records(log, "intent.granted")[0]["trace"]
    with pytest.raises(IntentcageError, match="traceparent"):
        box.run(["true"], trace="nonsense")
