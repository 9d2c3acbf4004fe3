// A sandbox's files. Each operation is a command, so the rules, the log and the history see it like any other.
import * as fs from "node:fs/promises";
import * as paths from "node:path/posix";
import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import * as tar from "tar";
import type { Result } from "./command.js";
import { FileError, IntentRefused } from "./errors.js";
import { FILE_TOOLS } from "./interface.js";
import type { RunOptions } from "./options.js";
import { type Intent, literal } from "./values.js";

const LARGEST_FILE = 100 * 2 ** 20;
const LARGEST_TRANSFER = 2 ** 30;
const ENV = { PATH: "/usr/bin:/bin", LC_ALL: "C" };
const CODES = {
  "No such file or directory": "ENOENT",
  "Is a directory": "EISDIR",
  "Not a directory": "ENOTDIR",
  "File exists": "EEXIST",
  "Invalid argument": "EINVAL",
  "No space left on device": "ENOSPC",
  "Permission denied": "EACCES",
};

type Tool = Exclude<keyof typeof FILE_TOOLS, "around">;
type Options = RunOptions & { number?: string };

export type FileInfo = { path: string; isFolder: boolean; size?: number };
export type FileOptions = { intents?: Intent[] };

function info(path: string, mode = "", size = ""): FileInfo {
  const kind = Number.parseInt(mode, 16) >> 12;
  return { path, isFolder: kind === 4, size: kind === 8 ? Number(size) : undefined };
}

/** Relative paths start at the workspace. A change gets `edit` for that one path, unless it is given `intents`. */
export class Files {
  readonly #workspace: string;
  readonly #added: string[];
  readonly #run: (argv: string[], options: RunOptions) => Promise<Result>;
  readonly #hasShell: boolean;

  constructor(
    box: { workspace: string; added: string[]; isolation: string },
    run: (argv: string[], options: RunOptions) => Promise<Result>,
  ) {
    this.#hasShell = box.isolation !== "wasm";
    this.#workspace = box.workspace;
    this.#added = box.added;
    this.#run = run;
  }

  read(path: string, { limit = LARGEST_FILE, intents }: FileOptions & { limit?: number } = {}): Promise<Buffer> {
    return this.#do("read", path, { intents, maxOutput: limit, number: `${Math.floor(limit) + 1}` });
  }

  /** Makes the missing folders, and writes through a symbolic link. */
  async write(path: string, data: string | Uint8Array, options: FileOptions & { mode?: number } = {}): Promise<void> {
    const mode = options.mode ? (options.mode & 0o777).toString(8) : undefined;
    await this.#change("write", await this.resolve(path), options, data, mode);
  }

  async makeFolder(path: string, options: FileOptions = {}): Promise<void> {
    await this.#change("make_folder", await this.resolve(path), options);
  }

  /** A file, a symbolic link itself, or a folder with all that is in it. */
  async remove(path: string, options: FileOptions = {}): Promise<void> {
    const real = paths.join(await this.resolve(paths.dirname(path)), paths.basename(path));
    if (`${this.#workspace}/`.startsWith(paths.join(real, "/"))) {
      throw new FileError("EINVAL", path, "cannot remove the workspace, or a folder above it");
    }
    await this.#change("remove", real, options);
  }

  async resolve(path: string): Promise<string> {
    return (await this.#do("resolve", path)).toString();
  }

  async stat(path: string): Promise<FileInfo> {
    return info(path, ...(await this.#do("stat", path)).toString().split(" "));
  }

  async list(path = "."): Promise<FileInfo[]> {
    const rows = [...(await this.#do("list", path)).toString().matchAll(/([0-9a-f]+) (\d+) ([^/]+)\/\n/g)];
    const found = new Map(rows.map(([, mode, size, name = ""]) => [name, info(paths.join(path, name), mode, size)]));
    return [...found.values()].sort((one, other) => (one.path < other.path ? -1 : 1));
  }

  /** Copies a file or a folder of the caller's to `path`. */
  async upload(local: string, path: string, options: FileOptions = {}): Promise<void> {
    const status = await fs.stat(local);
    let size = status.size;
    const fits = (_: string, entry: { size: number }) => {
      size += entry.size;
      return size <= LARGEST_TRANSFER;
    };
    const names = status.isDirectory() ? (await fs.readdir(local)).map((name) => `./${name}`) : undefined;
    if (names?.length === 0) return this.makeFolder(path, options);
    const packing = () => buffer(tar.create({ cwd: local, portable: true, strict: true, filter: fits }, names ?? []));
    const data = size > LARGEST_TRANSFER ? "" : await (status.isDirectory() ? packing() : fs.readFile(local));
    if (size > LARGEST_TRANSFER) throw new FileError("EFBIG", local, `it has more than ${LARGEST_TRANSFER} bytes`);
    if (!status.isDirectory()) return this.write(path, data, { ...options, mode: status.mode });
    await this.#change("upload", await this.resolve(path), options, data);
  }

  /** Copies a file or a folder of the sandbox's to `local`. If one file is denied, nothing is written. */
  async download(path: string, local: string, { intents }: FileOptions = {}): Promise<void> {
    if (!(await this.stat(path)).isFolder) {
      const data = await this.read(path, { intents, limit: LARGEST_TRANSFER });
      await fs.mkdir(paths.dirname(local), { recursive: true });
      const mode = Number.parseInt(`${await this.#do("stat", path)}`, 16) & 0o777;
      await fs.writeFile(local, data, { mode });
      return fs.chmod(local, mode);
    }
    const packed = await this.#do("download", await this.resolve(path), { intents, maxOutput: LARGEST_TRANSFER });
    await fs.mkdir(local, { recursive: true });
    const withoutSetId = (_: string, entry: { mode?: number }) => {
      entry.mode = (entry.mode ?? 0) & 0o777;
      return true;
    };
    const settings = { cwd: local, strip: 2, preserveOwner: false, strict: true, filter: withoutSetId };
    await pipeline(Readable.from([packed]), tar.extract(settings));
  }

  #change(tool: Tool, real: string, { intents }: FileOptions, input?: Options["input"], number?: string) {
    const relative = paths.relative(this.#workspace, real) || ".";
    const own = relative !== ".." && !relative.startsWith("../");
    const inside = own || this.#added.some((folder) => `${real}/`.startsWith(`${folder}/`));
    const path = own ? relative : real;
    const edit = inside ? [{ name: "edit", paths: literal(path), why: "change it for a file tool" }] : [];
    return this.#do(tool, real, { intents: intents ?? edit, input, number });
  }

  async #do(tool: Tool, path: string, { number, ...options }: Options = {}): Promise<Buffer> {
    const words = [path.startsWith("/") ? path : `${this.#workspace}/${path}`, ...(number ? [number] : [])];
    const argv = this.#hasShell
      ? ["/bin/sh", "-c", FILE_TOOLS[tool].sh, tool, ...words]
      : ["python", "-c", FILE_TOOLS.around.python, ...words, FILE_TOOLS[tool].python];
    const limit = options.maxOutput ?? LARGEST_FILE;
    const maxOutput = Math.max(limit, 1 << 16);
    const result = await this.#run(argv, { env: ENV, timeout: 600, ...options, maxOutput }).catch((problem) => {
      throw problem instanceof IntentRefused ? new FileError("EACCES", path, problem.message) : problem;
    });
    if (result.truncated || result.stdout.length > limit) {
      throw new FileError("EFBIG", path, `it has more than ${limit} bytes`);
    }
    if (result.exitCode === 0) return result.stdout;
    const denial = result.denials.find(({ minor }) => !minor);
    if (denial) throw new FileError("EACCES", path, denial.hint);
    const said = result.stderr.toString();
    const [cause, code] = Object.entries(CODES).find((pair) => pair.some((it) => said.includes(`: ${it}\n`))) ?? [];
    throw new FileError(code ?? "EIO", path, cause ?? result.killed ?? said.trim().slice(-200));
  }
}
