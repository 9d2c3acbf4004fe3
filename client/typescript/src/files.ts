// A sandbox's files. Each operation is a command, so the rules, the log and the history see it like any other.
import * as fs from "node:fs/promises";
import * as paths from "node:path/posix";
import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import * as tar from "tar";
import type { Result } from "./command.js";
import { FileError, IntentRefused } from "./errors.js";
import type { RunOptions } from "./options.js";
import { type Intent, literal } from "./values.js";

const LARGEST_FILE = 100 * 2 ** 20;
const LARGEST_TRANSFER = 2 ** 30;
const ENV = { PATH: "/usr/bin:/bin", LC_ALL: "C" };
// Opening a FIFO would wait for its other end, and a device may never end.
const REGULAR = 'if [ -e "$1" ] && [ ! -f "$1" ] && [ ! -d "$1" ]; then echo ": Invalid argument" >&2; exit 1; fi; ';
const CODES = {
  "No such file or directory": "ENOENT",
  "Is a directory": "EISDIR",
  "Not a directory": "ENOTDIR",
  "File exists": "EEXIST",
  "Invalid argument": "EINVAL",
  "No space left on device": "ENOSPC",
  "Permission denied": "EACCES",
};

export type FileInfo = { path: string; isFolder: boolean; size?: number };
export type FileOptions = { intents?: Intent[] };

/** Relative paths start at the workspace. A change gets `edit` for that one path, unless it is given `intents`. */
export class Files {
  readonly #workspace: string;
  readonly #run: (argv: string[], options: RunOptions) => Promise<Result>;

  constructor(workspace: string, run: (argv: string[], options: RunOptions) => Promise<Result>) {
    this.#workspace = workspace;
    this.#run = run;
  }

  read(path: string, { limit = LARGEST_FILE, intents }: FileOptions & { limit?: number } = {}): Promise<Buffer> {
    return this.#do(`${REGULAR}exec head -c ${Math.floor(limit) + 1} -- "$1"`, path, { intents, maxOutput: limit });
  }

  /** Makes the missing folders, and writes through a symbolic link. */
  async write(path: string, data: string | Uint8Array, options: FileOptions & { mode?: number } = {}): Promise<void> {
    const chmod = options.mode ? ` && chmod ${(options.mode & 0o777).toString(8)} -- "$1"` : "";
    const script = `${REGULAR}mkdir -p -- "$(dirname -- "$1")/." && tee -- "$1" >/dev/null${chmod}`;
    await this.#change(script, await this.resolve(path), options, data);
  }

  async makeFolder(path: string, options: FileOptions = {}): Promise<void> {
    await this.#change('exec mkdir -p -- "$1"', await this.resolve(path), options);
  }

  /** A file, a symbolic link itself, or a folder with all that is in it. */
  async remove(path: string, options: FileOptions = {}): Promise<void> {
    const real = paths.join(await this.resolve(paths.dirname(path)), paths.basename(path));
    if (`${this.#workspace}/`.startsWith(paths.join(real, "/"))) {
      throw new FileError("EINVAL", path, "cannot remove the workspace, or a folder above it");
    }
    await this.#change('exec rm -r -- "$1"', real, options);
  }

  async resolve(path: string): Promise<string> {
    return (await this.#do('exec realpath -mz -- "$1"', path)).subarray(0, -1).toString();
  }

  async stat(path: string): Promise<FileInfo> {
    const [mode = "", size] = (await this.#do('exec stat -Lc "%f %s" -- "$1"', path)).toString().split(" ");
    const kind = Number.parseInt(mode, 16) >> 12;
    return { path, isFolder: kind === 4, size: kind === 8 ? Number(size) : undefined };
  }

  async list(path = "."): Promise<FileInfo[]> {
    const listing = await this.#do('exec find "$1/" -mindepth 1 -maxdepth 1 -printf "%Y %y %s %f\\0"', path);
    const found = [...listing.toString().matchAll(/(.) (.) (\d+) ([^\0]*)\0/g)].map(
      ([, to, kind, size, name = ""]) => ({
        path: paths.join(path, name),
        isFolder: to === "d",
        size: kind === "f" ? Number(size) : undefined,
      }),
    );
    return found.sort((one, other) => (one.path < other.path ? -1 : 1));
  }

  /** Copies a file or a folder of the caller's to `path`. */
  async upload(local: string, path: string, options: FileOptions = {}): Promise<void> {
    const status = await fs.stat(local);
    let size = status.size;
    const fits = (_: string, entry: { size: number }) => {
      size += entry.size;
      return size <= LARGEST_TRANSFER;
    };
    const packing = () => buffer(tar.create({ cwd: local, portable: true, strict: true, filter: fits }, ["."]));
    const data = size > LARGEST_TRANSFER ? "" : await (status.isDirectory() ? packing() : fs.readFile(local));
    if (size > LARGEST_TRANSFER) throw new FileError("EFBIG", local, `it has more than ${LARGEST_TRANSFER} bytes`);
    if (!status.isDirectory()) return this.write(path, data, { ...options, mode: status.mode });
    const script = 'mkdir -p -- "$1" && exec tar -x --no-same-owner --no-overwrite-dir -C "$1"';
    await this.#change(script, await this.resolve(path), options, data);
  }

  /** Copies a file or a folder of the sandbox's to `local`. If one file is denied, nothing is written. */
  async download(path: string, local: string, { intents }: FileOptions = {}): Promise<void> {
    if (!(await this.stat(path)).isFolder) {
      const data = await this.read(path, { intents, limit: LARGEST_TRANSFER });
      await fs.mkdir(paths.dirname(local), { recursive: true });
      const mode = Number.parseInt(`${await this.#do('exec stat -Lc %a -- "$1"', path)}`, 8) & 0o777;
      await fs.writeFile(local, data, { mode });
      return fs.chmod(local, mode);
    }
    const script = 'exec tar -c --hard-dereference --mode=a-s -C "$1" .';
    const packed = await this.#do(script, path, { intents, maxOutput: LARGEST_TRANSFER });
    await fs.mkdir(local, { recursive: true });
    await pipeline(Readable.from([packed]), tar.extract({ cwd: local, preserveOwner: false, strict: true }));
  }

  #change(script: string, real: string, { intents }: FileOptions, input?: string | Uint8Array): Promise<Buffer> {
    const path = paths.relative(this.#workspace, real) || ".";
    const inside = path !== ".." && !path.startsWith("../");
    const edit = inside ? [{ name: "edit", paths: literal(path), why: "change it for a file tool" }] : [];
    return this.#do(script, real, { intents: intents ?? edit, input });
  }

  async #do(script: string, path: string, options: RunOptions = {}): Promise<Buffer> {
    const argv = ["/bin/sh", "-c", script, "sh", path.startsWith("/") ? path : `${this.#workspace}/${path}`];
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
    const [cause, code] = Object.entries(CODES).find(([words]) => said.includes(`: ${words}\n`)) ?? [];
    throw new FileError(code ?? "EIO", path, cause ?? result.killed ?? said.trim().slice(-200));
  }
}
