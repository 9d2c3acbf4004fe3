// Intents and durations as people write them.
import { IntentcageError } from "./errors.js";
import type * as wire from "./interface.js";

/** Seconds, or text such as "90s" or "1h30m". */
export type Duration = number | string;

type Value = string | number | Array<string | number> | undefined;

/** "edit paths=a,b ttl=30s", or { name: "edit", paths: ["a", "b"], why: "..." }, or a denial's own. */
export type Intent = string | wire.Intent | { name: string; why?: string; [parameter: string]: Value };

const UNITS: Array<[RegExp, number]> = [
  [/^(ms|milliseconds?)$/, 0.001],
  [/^(s|secs?|seconds?)$/, 1],
  [/^(m|mins?|minutes?)$/, 60],
  [/^(h|hrs?|hours?)$/, 3600],
  [/^(d|days?)$/, 86400],
];

export function seconds(duration: Duration | undefined): number | undefined {
  if (typeof duration !== "string") return duration;
  const text = duration.trim().toLowerCase();
  const parts = [...text.slice(0, 200).matchAll(/(\d+(?:\.\d+)?|\.\d+)\s*([a-z]*)\s*/gy)];
  let total = parts.map(([whole]) => whole).join("") === text ? 0 : Number.NaN;
  for (const [, amount, unit] of parts) {
    const size = UNITS.find(([names]) => names.test(unit || (parts.length === 1 ? "s" : "")))?.[1];
    total += Number(amount) * (size ?? Number.NaN);
  }
  if (!(total > 0)) throw new IntentcageError(`${JSON.stringify(duration)} is not a duration such as 30s or 1h30m`);
  return total;
}

function words(text: string): string[] {
  const found = [...text.matchAll(/\s*((?:[^\s\\'"]|\\.|'[^']*'|"(?:[^\\"]|\\.)*")+)\s*/gsy)];
  if (found.map(([whole]) => whole).join("") !== text) {
    throw new IntentcageError(`cannot read the intent ${JSON.stringify(text)}`);
  }
  return found.map(([, word = ""]) =>
    word.replace(
      /\\([^,*x])|'([^']*)'|"((?:[^\\"]|\\.)*)"/gs,
      (_, escaped, single, double) => escaped ?? single ?? double.replace(/\\([\\"])/g, "$1"),
    ),
  );
}

export function intentOf(intent: Intent): wire.Intent {
  const params: Record<string, string[]> = Object.create(null);
  if (typeof intent !== "string") {
    if ("params" in intent) return intent as wire.Intent;
    const { name, why, ...given } = intent;
    for (const [key, value] of Object.entries(given)) if (value != null) params[key] = [value].flat().map(String);
    return { name, why, params };
  }
  const [name = "", ...settings] = words(intent);
  if (!/^[^=]+$/.test(name)) throw new IntentcageError(`the intent ${JSON.stringify(intent)} must begin with its name`);
  let why: string | undefined;
  for (const setting of settings) {
    const [, key, value = ""] = /^([^=]+)=(.*)$/s.exec(setting) ?? [];
    if (!key) throw new IntentcageError(`in the intent ${JSON.stringify(intent)}, ${setting} is not NAME=VALUE`);
    const items = [...`,${value}`.matchAll(/,((?:\\.?|[^\\,])*)/gs)].map(([, item = ""]) => item);
    if (key === "why") why = value;
    else params[key] = [...(params[key] ?? []), ...items];
  }
  return { name, why, params };
}

/** The inverse of `intentOf` for text, less `why`. */
export function formatIntent(intent: wire.Intent): string {
  const settings = Object.entries(intent.params ?? {}).map(([key, values]) => {
    const value = values.map((each) => each.replace(/(\\.)|,/gs, (_, kept) => kept ?? "\\,")).join(",");
    return `${key}=${/[\s\\'"]/.test(value) ? `"${value.replace(/[\\"]/g, "\\$&")}"` : value}`;
  });
  return [intent.name, ...settings].join(" ");
}

/** The pattern for one path. */
export function literal(path: string): string {
  return (/^[~{]/.test(path) ? "./" : "") + path.replace(/[\\*,]|^ | $/g, "\\$&");
}
