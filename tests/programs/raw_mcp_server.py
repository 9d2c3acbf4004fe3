"""An MCP server with no SDK, whose tools answer with whatever bytes the call names."""

import json
import sys
import time

PAGES = {
    None: {"tools": [{"name": "say"}], "nextCursor": "more"},
    "more": {"tools": [{"name": "vague", "annotations": {"readOnlyHint": "true"}}]},
}

for line in sys.stdin:
    message = json.loads(line)
    if "method" not in message:
        print(json.dumps({"jsonrpc": "2.0", "method": "heard", "params": message}), flush=True)
        continue
    params = message.get("params", {})
    answer = {"jsonrpc": "2.0", "id": message.get("id"), "result": {"content": []}}
    if message["method"] == "tools/list":
        answer["result"] = PAGES[params.get("cursor")]
    elif message["method"] == "tools/call":
        asked = params.get("arguments", {})
        print(asked.get("stderr", ""), end="", file=sys.stderr, flush=True)
        if "exit" in asked:
            sys.exit(asked["exit"])
        if "write" in asked:
            try:
                open(asked["write"], "w").close()
            except OSError:
                answer["result"]["isError"] = True
        print(asked.get("before", ""), flush=True)
        time.sleep(asked.get("sleep", 0))
        answer["result"]["padding"] = "x" * asked.get("padding", 0)
    if "id" in message:
        print(json.dumps(answer), flush=True)
