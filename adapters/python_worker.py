"""Runs inside a sandbox, with only the standard library: executes one step of Python after another, and keeps state.

Each message is a line of JSON on the first standard input or output. What the code prints goes to standard error.
"""

import ast
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any


class FinalAnswer(BaseException):
    """Not an Exception, so that the code's own handlers let it pass."""


class Worker:
    def __init__(self) -> None:
        self._orders = os.fdopen(os.dup(0))
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._names: dict[str, Any] = {"__name__": "__main__"}
        self._one_call = threading.Lock()

    def _send(self, **message: object) -> None:
        print(json.dumps(message, default=str, skipkeys=True), file=self._replies, flush=True)

    def _tool(self, name: str) -> Callable[..., Any]:
        def call(*arguments: object, **keywords: object) -> Any:
            with self._one_call:
                self._send(tool=name, arguments=arguments, keywords=keywords)
                reply = json.loads(self._orders.readline())
            if "error" in reply:
                raise RuntimeError(reply["error"])
            if name == "final_answer":
                raise FinalAnswer
            return reply["value"]

        return call

    def _execute(self, code: str) -> object:
        """Returns the value of the last statement, if that is an expression."""
        module = ast.parse(code, "<step>")
        last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
        exec(compile(module, "<step>", "exec"), self._names)
        if isinstance(last, ast.Expr):
            return eval(compile(ast.Expression(last.value), "<step>", "eval"), self._names)
        return None

    def serve(self) -> None:
        while line := self._orders.readline():
            order = json.loads(line)
            self._names |= order["variables"] | {name: self._tool(name) for name in order["tools"]}
            try:
                value = self._execute(order["code"])
                self._send(value=None if value is None else str(value))
            except FinalAnswer:
                self._send()
            except BaseException as problem:
                told = traceback.TracebackException.from_exception(problem)
                told.stack[:] = [frame for frame in told.stack if frame.filename != "<string>"]
                sys.stderr.writelines(told.format())
                self._send(failed=True)


if __name__ == "__main__":
    Worker().serve()
