"""What is known of a tool: one row. tools.toml has the built-in rows, and the rules may add more.

A field with a description may stand in the rules. The others could carry anything of the caller's into a sandbox, so
only the built-in rows have them. tools.toml explains *templates* and *conditions*.
"""

import enum
import functools
import os
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

Texts = tuple[str, ...]

OTHER = "other"
"""The role of an index that stands beside the public ones."""


class Format(enum.StrEnum):
    INI = "ini"
    JSON = "json"
    PROPERTIES = "properties"
    TOML = "toml"
    XML = "xml"
    YAML = "yaml"
    # Each of these belongs to one family of tools.
    APT_SOURCES = "apt-sources"
    BUNDLER = "bundler"
    DENO_TOKENS = "deno-tokens"
    GO_ENV = "go-env"
    GRADLE_SCRIPT = "gradle-script"
    HGRC = "hgrc"
    NETRC = "netrc"
    NPMRC = "npmrc"
    NUGET_LOGIN = "nuget-login"
    YARNRC = "yarnrc"


COMMON_FORMATS = (Format.INI, Format.JSON, Format.PROPERTIES, Format.TOML, Format.XML, Format.YAML)


class _Part(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    of_the_rules: bool = False


class Settings(_Part, frozen=True, kw_only=True):
    paths: Annotated[Texts, Meta(description="The files. A later one overrides an earlier one.")] = ()
    format: Annotated[Format, Meta(description="Their format.")] = Format.INI
    inside: Annotated[str, Meta(description="Their place in the sandbox's home. Without it they stay outside.")] = ""
    keep: Annotated[Texts, Meta(description="The keys that go inside, each as a.b.c.")] = ()
    text: str = ""  # a template, for settings that are the value of a variable
    prefix: str = ""  # each variable that begins so is one setting
    unless: str = ""  # a condition


class IndexRule(_Part, frozen=True, kw_only=True):
    urls: Annotated[Texts, Meta(description="Where the user's settings name it.")] = ()
    logins: Annotated[Texts, Meta(description="Where its login may be. The first that is there counts.")] = ()
    mirror: Annotated[bool, Meta(description="Whether it takes the place of the tool's public hosts.")] = False
    mirror_if: Texts = ()  # conditions, of which one is enough
    role: str = OTHER  # its `tool` in CreateSandbox. That of a mirror is the row's name
    each: Texts = ()  # keys that give <name> in the place of `urls`. It adds no index that is known already
    when: str = ""  # a condition
    unless: str = ""
    needs_login: bool = False
    pattern: str = ""  # a regular expression that finds the URLs in a value. It may have the groups `url` and `name`
    bare_hosts: bool = False  # a URL may lack its https://
    placeholder: str = ""  # a variable that must not be empty inside, if there is a login
    variable: str = ""  # it tells the tool these URLs
    plain_http: str = ""  # a variable that lists those hosts which have no TLS
    line: str = ""  # FILE: TEXT, which tells the tool an <url> that has this <role>


class Folder(_Part, frozen=True, kw_only=True):
    folder: Annotated[str, Meta(description="Where the user's own downloads are.")] = ""
    link: Annotated[str, Meta(description="The path in the sandbox's home at which the tool looks for them.")] = ""
    variable: Annotated[str, Meta(description="The variable by which the tool finds them.")] = ""
    line: str = ""  # FILE: TEXT, which tells the tool the <folder>
    manifests: Texts | None = None  # in the place of the row's. With none, the caller's own are never shown
    program: str = ""  # it counts only with this on the PATH
    if_there: bool = False  # it counts only if the caller has it. Otherwise the tool's usual place lies in ~/.cache
    in_images: bool = True  # false where its variable would hide what an image has installed
    from_the_index: bool = True  # false for what the tool gets elsewhere
    names_urls: bool = False  # the tool notes there where each came from, with any login in that URL
    private: Texts = ()  # the caller's own are not shown while they have such a name among them


class Tool(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    about: Annotated[str, Meta(description="What it is for, in a few words.")] = ""
    enabled: Annotated[bool, Meta(description="false removes a built-in row.")] = True
    programs: Annotated[Texts, Meta(description="If there are any, the row counts only for who has one of them.")] = ()
    manifests: Annotated[Texts, Meta(description="A workspace with such a file gets the user's own downloads.")] = ()
    public: Annotated[Texts, Meta(description="HOST[:PORT][/PATH] of its index, unless the user has a mirror.")] = ()
    always: Annotated[Texts, Meta(description="The same for what it asks beside a mirror too.")] = ()
    names: Annotated[Texts, Meta(description="What <name> stands for in the paths of those.")] = ()
    variables: Annotated[Texts, Meta(description="The user's variables that go inside.")] = ()
    sets: Annotated[Texts, Meta(description="NAME=VALUE of variables that every sandbox gets.")] = ()
    authorities: Annotated[Texts, Meta(description="Files of authorities that the relay trusts for indexes.")] = ()
    installs: Annotated[Texts, Meta(description="Patterns that `install` may write.")] = ()
    builds: Annotated[Texts, Meta(description="Patterns that `build` may write.")] = ()
    commits: Annotated[Texts, Meta(description="Patterns that `commit` may write.")] = ()
    installs_by: Annotated[Texts, Meta(description='Each "PROGRAM [VERB...]" that is an install.')] = ()
    locks: Annotated[Texts, Meta(description="Its lock file, and what else such a command changes there.")] = ()
    settings: Annotated[dict[str, Settings], Meta(description="A file of the user's settings.")] = {}
    index: Annotated[dict[str, IndexRule], Meta(description="An index that those settings may name.")] = {}
    downloads: Annotated[dict[str, Folder], Meta(description="A folder that lasts between sandboxes.")] = {}
    logins: Texts = ()  # for all of its indexes, after their own
    reads: str = ""  # an earlier row, whose settings and logins lie beneath its own
    follows: str = ""  # an earlier row, whose mirror it takes unless it has one, or its lock file names a public host
    probe: str = ""  # the URL of its public index, for `doctor`
    small_page: str = ""  # what `doctor` asks of an index, whose top is often a list of all that it has, or closed
    expands: str = ""  # how its settings spell a variable: ${}, $, ${env.} or %
    adds_up: bool = False  # a later file's values count beside an earlier one's
    leave_out: Texts = ()  # keys that mean nothing inside, or hold a login that their name does not tell of
    places: Texts = ()  # keys that are left out if they name a place on the host
    stand_ins: Texts = ()  # the same for logins that must not be missing. With any, all logins get a placeholder
    adds: Texts = ()  # FILE: TEXT of lines that come before the user's settings
    trusts: Texts = ()  # variables that name the <bundle> of authorities, or VARIABLE: TEXT for one that names settings
    shows: Texts = ()  # templates of files and folders that are shown read-only
    copies: Texts = ()  # files in the home that hold no login, and go inside as they are
    above: Texts = ()  # files that it looks for in each folder above the project
    of_the_system: bool = False  # an image has settings of its own for it


Tools = Mapping[str, Tool]


@functools.cache
def built_in() -> dict[str, Tool]:
    import tomllib  # a client gets the rows from its daemon

    with open(os.path.join(os.path.dirname(__file__), "tools.toml"), "rb") as file:
        return msgspec.convert(tomllib.load(file), dict[str, Tool])


def _extended(row: Tool, more: Tool) -> Tool:
    changes: dict[str, object] = {}
    for field in Tool.__struct_fields__:
        old = getattr(row, field)
        new = getattr(more, field)
        if isinstance(new, tuple):
            changes[field] = (*(old or ()), *new) if new else old
        elif isinstance(new, dict):
            # A cache has its part's name. Any other name is only a label, which must not replace a built-in part.
            mark = "" if field == "downloads" else "+"
            changes[field] = old | {mark + name: replace(part, of_the_rules=True) for name, part in new.items()}
    return replace(row, **changes)


def in_force(of_the_rules: Tools) -> dict[str, Tool]:
    """A row of the rules adds to the built-in one of its name."""
    rows = dict(built_in())
    for name, more in of_the_rules.items():
        if not more.enabled:
            rows.pop(name, None)
        elif name in rows and not rows[name].programs:  # it counts for everyone, and goes on doing so
            rows[name] = _extended(rows[name], replace(more, programs=()))
        else:
            rows[name] = _extended(rows.get(name, Tool()), more)
    return rows


def file_and_line(text: str) -> tuple[str, str]:
    file, _, line = text.partition(": ")
    return file, line
