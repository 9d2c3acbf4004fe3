"""The well-known providers of models, from providers.toml."""

import functools
import tomllib
from collections.abc import Mapping
from importlib import resources

import msgspec

from intentcage.cli.agent.models import Api, Key


class Provider(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    url: str
    version: str = ""
    moved_by: list[str] = []
    keys: dict[str, str] = {}

    def key(self, environ: Mapping[str, str]) -> Key | None:
        found = (Key(name, environ.get(name, "").strip(), header) for name, header in self.keys.items())
        return next((each for each in found if each.value), None)

    def moved(self, environ: Mapping[str, str]) -> str | None:
        return next(filter(None, map(environ.get, self.moved_by)), None)

    def api(self, environ: Mapping[str, str]) -> Api:
        return Api(self.moved(environ) or self.url, self.key(environ))

    def leading_to(self, api: Api) -> dict[str, str]:
        """The variables that make an agent ask there."""
        return {} if api.inside == self.url else dict.fromkeys(self.moved_by, api.inside)


@functools.cache
def known() -> dict[str, Provider]:
    text = resources.files("intentcage.cli.agent").joinpath("providers.toml").read_text()
    return msgspec.convert(tomllib.loads(text), dict[str, Provider])
