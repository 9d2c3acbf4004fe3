"""As much of GitHub's API as gh needs to list and open pull requests."""

import json

from graphql import OperationType, parse

TOKEN = "gho_an-unusual-token"
REPOSITORY = {
    "id": "R1",
    "name": "app",
    "owner": {"login": "acme"},
    "viewerPermission": "WRITE",
    "defaultBranchRef": {"name": "main"},
    "pullRequests": {"nodes": [], "totalCount": 0},
}


def _selected(selections, value):
    """Of what we have, only what was asked for."""
    if not isinstance(value, dict) or selections is None:
        return value
    fields = [each for each in selections.selections if each.kind == "field"]
    if len(fields) < len(selections.selections):
        return value
    return {(x.alias or x.name).value: _selected(x.selection_set, value.get(x.name.value)) for x in fields}


class Forge:
    def __init__(self):
        self.changes = []

    def answer(self, method, path, headers, body):
        """A status and a body."""
        if headers["Authorization"] != f"token {TOKEN}":
            return 401, b'{"message": "Bad credentials"}'
        if not path.endswith("/graphql"):
            self.changes += [path] if method != "GET" else []
            return 200, json.dumps({"login": "me", "echo": headers["Authorization"]}).encode()
        request = json.loads(body)
        operation = next(each for each in parse(request["query"]).definitions if each.kind == "operation_definition")
        if operation.operation is OperationType.MUTATION:
            self.changes.append(request.get("variables", {}).get("input"))
        made = {"pullRequest": {"id": "P1", "url": "https://forge.test/acme/app/pull/1"}}
        data = {"repository": REPOSITORY, "viewer": {"login": "me"}, "createPullRequest": made}
        return 200, json.dumps({"data": _selected(operation.selection_set, data)}).encode()
