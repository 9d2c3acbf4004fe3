"""Finds the URLs in apt's sources, in both of their formats: sources.list(5)."""

import re


def uncommented(text: str) -> str:
    return re.sub(r"(?m)^[ \t]*#.*\n?", "", text)


def urls_in(text: str) -> list[str]:
    text = uncommented(text)
    urls = re.findall(r"(?m)^[ \t]*deb(?:-src)?\s+(?:\[[^\]]*\]\s+)?(\S+)", text)
    for stanza in re.split(r"\n\s*\n", text):
        if not re.search(r"(?im)^Enabled:\s*(?:no|false)", stanza):
            urls += " ".join(re.findall(r"(?im)^URIs:(.*(?:\n[ \t].*)*)", stanza)).split()
    return [url for url in urls if url.startswith("http")]
