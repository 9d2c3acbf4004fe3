"""How each model's API spells a scripted answer, and the results of tools in a request."""

import json

DONE = "All done."


def _text(content):
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content or ())


def _for_claude(call, number):
    """The Messages API's events."""
    block = {"type": "tool_use", "id": f"toolu_{number}", "name": call[0], "input": {}} if call else None
    delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])} if call else None
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "scripted", "content": []}
    return [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block or {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": delta or {"type": "text_delta", "text": DONE}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def _for_codex(call, number):
    """The Responses API's events."""
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": DONE}]}
    if call and isinstance(call[1], str):
        item = {"type": "custom_tool_call", "call_id": f"call_{number}", "name": call[0], "input": call[1]}
    elif call:
        item = {"type": "function_call", "call_id": f"call_{number}", "name": call[0], "arguments": json.dumps(call[1])}
    return [
        {"type": "response.created", "response": {"id": f"resp_{number}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"resp_{number}"}},
    ]


def _for_gemini(call, number):
    part = {"functionCall": {"name": call[0], "args": call[1]}} if call else {"text": DONE}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


def _for_chat(call, number):
    """Chat Completions. A call that is only a text is the answer itself."""
    delta = {"role": "assistant", "content": call or DONE}
    if isinstance(call, tuple):
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        delta = {"tool_calls": [{"index": 0, "id": f"call_{number}", "type": "function", "function": function}]}
    reason = "tool_calls" if isinstance(call, tuple) else "stop"
    choices = {"index": 0, "delta": delta}, {"index": 0, "delta": {}, "finish_reason": reason}
    return [{"id": f"chat_{number}", "object": "chat.completion.chunk", "choices": [each]} for each in choices]


def _results(body):
    if "contents" in body:
        parts = [part for each in body["contents"] for part in each["parts"] if "functionResponse" in part]
        return [" ".join(map(str, part["functionResponse"]["response"].values())) for part in parts]
    if "input" in body:
        return [_text(item["output"]) for item in body["input"] if item.get("type", "").endswith("call_output")]
    parts = [part for each in body["messages"] if isinstance(each.get("content"), list) for part in each["content"]]
    results = [_text(part.get("content")) for part in parts if part["type"] == "tool_result"]
    return results or [_text(each["content"]) for each in body["messages"] if each["role"] == "tool"]


def _heard_by_aider(world, body):
    """It has no tools. What its user's messages have newly brought is the result of the last answer."""
    said = [_text(each["content"]) for each in body["messages"] if each["role"] == "user"]
    new = "\n".join(each for each in said if each not in world.heard)
    results = [*world.results, new][: len(world.script)] if world.heard else []
    world.heard.update(said)
    return results


_BY_ENDING = {
    "/v1/messages": _for_claude,
    "/responses": _for_codex,
    "enerateContent": _for_gemini,
    "/chat/completions": _for_chat,
}


def is_prompt(path):
    return path.partition("?")[0].endswith(tuple(_BY_ENDING))


def answer(world, path, raw):
    """Returns the type of the content, and the content."""
    (events,) = (each for ending, each in _BY_ENDING.items() if path.partition("?")[0].endswith(ending))
    whole = json.loads(raw)
    body, call, results = whole.get("request", whole), None, []
    if body.get("tools") or (events is _for_chat and b"SEARCH/REPLACE" in raw):
        world.results = results = _results(body) if body.get("tools") else _heard_by_aider(world, body)
        call = world.script[len(results)] if len(results) < len(world.script) else None
        call = call(results) if callable(call) else call
    told = [{"response": each} if "request" in whole else each for each in events(call, len(results))]
    if events is _for_chat and not body.get("stream"):
        choice = {"index": 0, "message": told[0]["choices"][0]["delta"], "finish_reason": "stop"}
        return "application/json", json.dumps({"id": "chat", "object": "chat.completion", "choices": [choice]})
    if ":generateContent" in path:
        return "application/json", json.dumps(told[0])
    lines = (f"event: {each['type']}\n" if "type" in each else "" for each in told)
    return "text/event-stream", "".join(f"{x}data: {json.dumps(each)}\n\n" for x, each in zip(lines, told, strict=True))
