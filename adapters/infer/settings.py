"""A project's JSON and TOML files, in which any value may be missing or of the wrong kind."""

import json
import tomllib

from intentcage.adapters.infer import marks


class Settings(dict[str, object]):
    @classmethod
    def parse(cls, name: str, text: str) -> "Settings":
        """A file that cannot be parsed has no settings."""
        try:
            if name.endswith(".toml"):
                return cls(tomllib.loads(text))
            found = json.loads(text)
        except (ValueError, RecursionError):
            return cls()
        return cls(found if isinstance(found, dict) else {})

    def part(self, *keys: str) -> "Settings":
        found: object = self
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return Settings(found if isinstance(found, dict) else {})

    def parts(self, key: str) -> "list[Settings]":
        return [Settings(each) for each in self._several(key) if isinstance(each, dict)]

    def text(self, key: str) -> str:
        found = self.get(key)
        return marks.unmarked(found) if isinstance(found, str) else ""

    def texts(self, key: str) -> list[str]:
        return [marks.unmarked(each) for each in self._several(key) if isinstance(each, str)]

    def _several(self, key: str) -> list[object]:
        found = self.get(key)
        return found if isinstance(found, list) else [found]
