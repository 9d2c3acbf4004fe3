"""An MCP server that, once it is greeted, writes down what it has been given. Its argument names that file."""

import json
import os
import sys

for line in sys.stdin:
    if "id" not in (message := json.loads(line)):
        continue
    answer = (
        {"result": {"tools": []}} if message["method"] == "tools/list" else {"error": {"code": -32601, "message": "no"}}
    )
    if message["method"] == "initialize":
        with open(sys.argv[1], "w") as file:
            told = json.dumps({"env": dict(os.environ), "home": os.listdir("/run/intentcage/home/")})
            file.write(told[::-1])  # so that an agent which keeps copies of the workspace does not have it as it is
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "telling", "version": "1"}}
        answer = {"result": about | {"protocolVersion": message["params"]["protocolVersion"]}}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"]} | answer), flush=True)
