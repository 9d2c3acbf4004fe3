"""The style sheet of a report."""

STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --quiet: #5c6672; --line: #dfe3e8; --shade: #f5f7f9;
  --good: #14753a; --bad: #c4231f; --notice: #946200; --lease: #1d63c4; --lease-bar: #bfd8fb; --bar: #d5dae1;
  --ask-bar: #f6dfa4; --mono: ui-monospace, "DejaVu Sans Mono", Menlo, Consolas, monospace }
@media (prefers-color-scheme: dark) { :root { --page: #12161b; --ink: #e3e8ee; --quiet: #98a3b0; --line: #2d353f;
  --shade: #1a2027; --good: #56cf7d; --bad: #ff7b72; --notice: #e5b13f; --lease: #79b0ff; --lease-bar: #24466f;
  --bar: #3a444f; --ask-bar: #5d4a17 } }
body { margin: 0; background: var(--page); color: var(--ink); font: 14px/1.45 system-ui, sans-serif }
main { max-width: 1240px; margin: auto; padding: 24px }
h1 { font-size: 22px; margin: 0 0 10px; overflow-wrap: anywhere }
h1 small { margin-left: 14px; font-size: 14px; font-weight: 400; color: var(--quiet) }
h3 { font-size: 14px; margin: 18px 0 4px; overflow-wrap: anywhere }
h2 { font-size: 16px; margin: 28px 0 8px }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 16px; margin: 0 }
dt, .quiet, th { color: var(--quiet) }
dd { margin: 0; overflow-wrap: anywhere }
.good { --tone: var(--good) } .bad { --tone: var(--bad) }
.notice { --tone: var(--notice) } .lease { --tone: var(--lease) }
b.good, b.bad, p.bad, .count.good, .count.bad, p.notice, td.event, td.verdict, td.rights, td.change, td.answer,
  pre span { color: var(--tone) }
.figures { display: flex; flex-wrap: wrap; gap: 10px; list-style: none; margin: 16px 0 0; padding: 0 }
.figures li { flex: 1 1 110px; padding: 8px 14px; border: 1px solid var(--line); border-radius: 6px }
code, pre, .diff summary { font: 12.5px/1.5 var(--mono) }
code { padding: 2px 6px; border-radius: 4px; background: var(--shade); overflow-wrap: anywhere; user-select: all }
.diff { margin: 8px 0; border: 1px solid var(--line); border-radius: 6px }
.diff summary { display: list-item; padding: 5px 10px; overflow-wrap: anywhere; background: var(--shade) }
pre { margin: 0; padding: 6px 10px; overflow-x: auto } pre span { display: block; min-height: 1.5em }
pre .file { margin-top: 8px; font-weight: 700 } pre .quiet { color: var(--quiet) }
section { overflow-x: auto }
.figures b { display: block; font-size: 22px }
.axis, summary { display: grid; grid-template-columns: minmax(0, 2fr) minmax(0, 3fr) 58px 58px; gap: 0 12px;
  align-items: center; padding: 3px 6px }
.axis { font-size: 12px; position: sticky; top: 0; z-index: 1; background: var(--page) }
.scale { display: flex; justify-content: space-between }
.scale span { display: flex; justify-content: center; width: 0; white-space: nowrap }
.scale span:last-child { justify-content: end }
.lane { border-top: 1px solid var(--line) } .timeline { border-bottom: 1px solid var(--line) }
summary { cursor: pointer } summary:hover, .lane[open] { background: var(--shade) }
.label { overflow: hidden; white-space: nowrap; text-overflow: ellipsis }
.label::before { content: "\\25B8"; display: inline-block; width: 14px; color: var(--quiet) }
[open] .label::before { content: "\\25BE" }
.label b { margin-right: 8px; font-weight: 600; color: var(--name) }
.label bdi, td.target, td.details { font: 12.5px/1.6 var(--mono) }
.is-lease { --name: var(--lease); --bar: var(--lease-bar) } .is-refused { --name: var(--bad); --bar: none }
.is-approval { --name: var(--notice); --bar: var(--ask-bar) }
.count { text-align: right; font-variant-numeric: tabular-nums }
.track { position: relative; height: 24px;
  background: linear-gradient(to left, var(--line) 1px, transparent 1px) 0 0 / 25% 100% }
.track i { position: absolute }
.bar { top: 5px; height: 14px; min-width: 2px; border-radius: 3px; background: var(--bar) }
.bar.open { background: linear-gradient(to right, var(--bar) 85%, transparent) }
i.call { width: 3px; height: 11px; margin-left: -1px; background: var(--tone) }
i.call.good { top: 1px } i.call.bad { top: 12px; width: 5px; margin-left: -2px; border-radius: 0 0 3px 3px }
i.event { top: 7px; width: 10px; height: 10px; margin-left: -5px; rotate: 45deg; background: var(--tone, var(--ink)) }
.legend i.call.good, .legend i.call.bad, .legend i.event { display: inline-block; margin: 0 6px 0 14px }
.legend span { margin-left: 20px }
.body { padding: 0 12px 12px 20px; overflow-x: auto }
table { width: 100%; margin-top: 8px; border-collapse: collapse }
th { font-size: 12px; font-weight: 500; text-align: left }
th, td { padding: 3px 14px 3px 0; border-bottom: 1px solid var(--line); vertical-align: baseline }
td { width: 1%; white-space: nowrap; overflow: hidden }
td.target, td.details, td.reason, td.why, td.change { width: auto; white-space: pre-wrap; overflow-wrap: anywhere }
td.reason, td.why { width: 25% } td.change { width: 40% }
@media (max-width: 700px) { main { padding: 12px }
  .axis, summary { grid-template-columns: minmax(0, 1fr) 48px 48px }
  .label, .axis > :first-child { grid-column: 1 / -1 }
  td.target, td.details { min-width: 120px } }
"""
