"""Go."""

import re

from intentcage.client.packages.found import Found, for_inside, text_of

_CARRIED = (
    r"GO(?:PROXY|PRIVATE|NOPROXY|SUMDB|NOSUMDB|INSECURE|FLAGS|TOOLCHAIN|111MODULE|EXPERIMENT|OS|ARCH|AMD64|WORK|ROOT)"
    r"|CGO_\w+"
)
_STORED = rf"{_CARRIED}|CC|CXX|FC|AR|PKG_CONFIG"  # as variables, these would not be for Go alone


def read(found: Found) -> None:
    text = text_of(found.environ.get("GOENV") or f"{found.config_home}/go/env")
    stored = dict(re.findall(r"(?m)^(\w+)=(.*?)\r?$", text))
    settings = stored | {name: value for name, value in found.environ.items() if value}
    for url in re.split("[,|]", settings.get("GOPROXY", "")):
        if url not in ("", "off", "direct"):
            found.add_index_with_netrc("go", url if "://" in url else f"https://{url}")
    lines = (f"{name}={value}\n" for name, value in stored.items() if re.fullmatch(_STORED, name))
    found.add_file(".config/go/env", for_inside("".join(lines)))
    found.carry(_CARRIED)
    if found.has("go"):
        first = settings.get("GOPATH", f"{found.home}/go").partition(":")[0]
        found.add_downloads("go", settings.get("GOMODCACHE", f"{first}/pkg/mod"), "go.mod", variable="GOMODCACHE")
