"""cargo. Only sparse registries count, since one that is a git repository takes more than GET."""

import os
import re

from intentcage.client.packages.found import Found, tables, text_of, toml_for_inside, toml_of

_PLACEHOLDER = "intentcage-placeholder"


def read(found: Found) -> None:
    environ = found.environ
    home = environ.get("CARGO_HOME") or f"{found.home}/.cargo"
    text = text_of(f"{home}/config") or text_of(f"{home}/config.toml")
    settings = toml_of(text)
    logins = toml_of(text_of(f"{home}/credentials") or text_of(f"{home}/credentials.toml"))
    sources = tables(settings.get("source"))
    registries = tables(settings.get("registries"))
    urls = {name: each.get("registry") or each.get("local-registry") for name, each in sources.items()}
    urls |= {name: each.get("index") for name, each in registries.items()}
    for key, value in environ.items():
        if match := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_INDEX", key):
            urls[match[1].lower().replace("_", "-")] = value
    found.carry(
        r"CARGO_(?!BUILD_TARGET_DIR)(?:BUILD|PROFILE|REGISTRIES|NET|TERM)_\w+|CARGO_INCREMENTAL|RUSTFLAGS|RUSTUP_TOOLCHAIN"
    )
    for name, url in urls.items():
        variable = f"CARGO_REGISTRIES_{name.upper().replace('-', '_')}_TOKEN"
        stored = tables(logins.get("registries")).get(name) or registries.get(name, {})
        token = environ.get(variable) or stored.get("token")
        if isinstance(url, str) and url.startswith(("sparse+", "/")):
            tool = "cargo" if sources.get("crates-io", {}).get("replace-with") == name else "other"
            found.add_index(tool, url.removeprefix("sparse+"), token if isinstance(token, str) else None)
            if token:  # cargo does not ask a closed registry without one
                found.env[variable] = _PLACEHOLDER
    elsewhere = ["target-dir"] if os.path.isabs(str(tables(settings).get("build", {}).get("target-dir", ""))) else []
    found.trust(str(tables(settings).get("http", {}).get("cainfo", "")))
    found.add_file(".cargo/config.toml", toml_for_inside(text, *elsewhere))
    if found.has("cargo"):
        for name in ("registry", "git"):
            found.add_downloads(f"cargo-{name}", f"{home}/{name}", "Cargo.toml", link=f".cargo/{name}")
