"""Draws the rows as an SVG, with a column of bars for each contender. It has its own ground, so any page suits it."""

from html import escape

from bench.figures import times
from bench.peers.contenders import Ours

LABELS, COLUMN, BAR, LINE, TOP = 330, 128, 76, 26, 84
LONGEST = 4  # a longer bar ends in a point
INK, FAINT, OURS, THEIRS = "#1f2328", "#59636e", "#0969da", "#9aa4af"


def _text(x, y, words, colour=INK, bold=False, size=13):
    weight = "bold" if bold else "normal"
    return f'<text x="{x:.0f}" y="{y}" fill="{colour}" font-size="{size}" font-weight="{weight}">{escape(words)}</text>'


def _bar(x, y, row, name, bold):
    if name not in row.samples:
        return _text(x, y, "failed" if name in row.failures else "n/a", FAINT)
    ratio = row.ratio(name)
    length, point = BAR * min(ratio, LONGEST) / LONGEST, 7 * (ratio > LONGEST)
    shape = f"M{x} {y - 12}h{length - point:.1f}l{point} 7.5l-{point} 7.5H{x}z"
    return (
        f'<path d="{shape}" fill="{OURS if name == Ours.name else THEIRS}"/>'
        f'<path d="M{x + BAR / LONGEST} {y - 15}v21" stroke="{INK}"/>'
        + _text(x + max(length, BAR / LONGEST) + 5, y, times(ratio), bold=bold)
    )


def draw(rows, stressed, names, caption):
    width, height = LABELS + COLUMN * len(names) + 10, TOP + LINE * len(rows) + 24
    title = "Time as a multiple of no sandbox, with the sandbox's start (shorter is faster)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="Helvetica, Arial, sans-serif" role="img"><title>{title}</title>',
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6" fill="#fff" stroke="#d1d9e0"/>',
        _text(16, 28, title, bold=True, size=15),
    ]
    for column, name in enumerate(names):
        parts.append(_text(LABELS + COLUMN * column, TOP - 26, name, OURS if name == Ours.name else INK, True))
    for line, row in enumerate(rows):
        y, bold = TOP + LINE * line, row is stressed
        if bold:
            parts.append(f'<rect x="8" y="{y - 17}" width="{width - 16}" height="{LINE - 1}" fill="#eef2f6"/>')
        parts.append(_text(16, y, row.title.replace("`", ""), bold=bold))
        parts += [_bar(LABELS + COLUMN * column, y, row, name, bold) for column, name in enumerate(names)]
    parts.append(_text(16, height - 16, f"Medians. The line marks no sandbox. {caption}.", FAINT, size=11))
    return "\n".join([*parts, "</svg>\n"])
