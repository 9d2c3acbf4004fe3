// Writes src/interface.ts from the daemon's varlink files, so that tsc holds every call to them.
// The scripts of the file tools go in too.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { parse } from "smol-toml";

const folder = new URL("../../protocol/", import.meta.url);
const PLAIN = { string: "string", int: "number", float: "number", bool: "boolean", object: "Record<string, unknown>" };
const camel = (name) => name.replace(/_(\w)/g, (_, letter) => letter.toUpperCase());
const opaque = new Set();

function readType(words) {
  const word = words.shift();
  if (word === "?") return `${readType(words)} | null`;
  if (word === "[]") return `Array<${readType(words)}>`;
  if (word === "[string]") return `Record<string, ${readType(words)}>`;
  if (word !== "(") return PLAIN[word] ?? word;
  const fields = [];
  const choices = [];
  for (let name = words.shift(); name !== ")"; name = words.shift()) {
    if (words[0] !== ":") {
      choices.push(JSON.stringify(name));
      continue;
    }
    words.shift();
    const optional = words[0] === "?" ? "?" : "";
    const type = readType(words);
    if (/^(Array<)?Record</.test(type)) opaque.add(camel(name));
    fields.push(`${camel(name)}${optional}: ${type};`);
  }
  return choices.length ? choices.join(" | ") : fields.length ? `{ ${fields.join(" ")} }` : "Record<string, never>";
}

const types = new Map();
const methods = [];
for (const file of readdirSync(folder).filter((name) => name.endsWith(".varlink"))) {
  const text = readFileSync(new URL(file, folder), "utf8").replace(/#.*/g, "");
  const words = text.match(/\[string\]|\[\]|[\w.]+|[():?]/g);
  const prefix = words.splice(0, 2)[1].replace(/^io\.intentcage\.?/, "");
  while (words.length) {
    const [kind, name] = words.splice(0, 2);
    const type = readType(words);
    if (kind === "method") methods.push(`"${prefix && `${prefix}.`}${name}": [${type}, ${readType(words)}];`);
    if (kind === "type" && (types.get(name) ?? type) !== type) throw new Error(`two types are called ${name}`);
    if (kind === "type") types.set(name, type);
  }
}
const tools = JSON.stringify(parse(readFileSync(new URL("file_tools.toml", folder), "utf8")));
const lines = [
  `export const FILE_TOOLS = ${tools};`,
  ...[...types].map(([name, type]) => `export type ${name} = ${type};`),
  `export interface Methods {\n${methods.join("\n")}\n}`,
  `/** The fields whose keys are data. */\nexport const OPAQUE = new Set(${JSON.stringify([...opaque])});`,
];
writeFileSync(new URL("src/interface.ts", import.meta.url), `${lines.join("\n")}\n`);
