// The ways to a daemon: its socket, or a tunnel through `intentcage dial`, here or behind ssh.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createConnection } from "node:net";
import { Duplex } from "node:stream";
import { IntentcageError } from "./errors.js";

export interface Route {
  name: string;
  /** Where the caller stands on the daemon's machine. */
  cwd(): string;
  environ(): Record<string, string>;
  dial(): Duplex;
  close(): Promise<void>;
}

const OPENED = 2 ** 32 - 1;
const PIECE = 1 << 18;
const LONGEST_GREETING = 1 << 22;

export function socketRoute(path: string): Route {
  return {
    name: `the daemon at ${path}`,
    cwd: () => process.cwd(),
    environ: () => ({ ...process.env }) as Record<string, string>,
    dial: () => createConnection(path),
    close: async () => {},
  };
}

export function sshCommand(address: string): string[] {
  const url = URL.canParse(address) ? new URL(address) : undefined;
  const host = url?.hostname.replace(/^\[|\]$/g, "") ?? "";
  if (!url || url.password || url.search || !/^[\w:][\w.:%-]*$/.test(host)) {
    throw new IntentcageError("an address has the form ssh://[USER@]HOST[:PORT][/SOCKET], and no password");
  }
  const socket = url.pathname.length > 1 ? ` '${decodeURIComponent(url.pathname).replaceAll("'", "'\\''")}'` : "";
  return [
    ...["/bin/sh", "-c", `exec ${process.env.INTENTCAGE_SSH_COMMAND || "ssh"} "$@"`, "ssh", "-T"],
    ...(url.username ? ["-l", decodeURIComponent(url.username)] : []),
    ...(url.port ? ["-p", url.port] : []),
    ...["-o", "ServerAliveInterval=30", "--", host, `intentcage dial${socket}`],
  ];
}

export async function tunnelRoute(name: string, [program = "", ...words]: string[]): Promise<Route> {
  const child = spawn(program, words);
  const ended = once(child, "close").catch((problem: Error) => {
    said = problem.message;
  });
  const open = new Map<number, Duplex>();
  let said = "";
  let next = 0;
  let arrived = Buffer.alloc(0);
  let far: [string, Record<string, string>] | undefined;
  child.stderr.on("data", (data) => {
    said = `${said}${data}`.slice(-2000);
  });
  child.stdin.on("error", () => {});
  ended.then(() => {
    for (const connection of open.values()) connection.destroy();
  });

  function send(number: number, data: Buffer, size = data.length, done?: () => void) {
    const head = Buffer.alloc(8);
    head.writeUInt32LE(number, 0);
    head.writeUInt32LE(size, 4);
    child.stdin.write(Buffer.concat([head, data]), () => done?.());
  }

  const greeted = new Promise<void>((resolve) => {
    child.stdout.on("data", (data: Buffer) => {
      arrived = Buffer.concat([arrived, data]);
      const greeting = far ? null : /intentcage dial 1 (.*)\n/.exec(arrived.toString("latin1"));
      if (greeting?.[1]) {
        far = JSON.parse(greeting[1]);
        arrived = arrived.subarray(greeting.index + greeting[0].length);
        resolve();
      }
      if (!far && arrived.length > LONGEST_GREETING) child.kill();
      while (far && arrived.length >= 8 && arrived.length >= 8 + arrived.readUInt32LE(4)) {
        const end = 8 + arrived.readUInt32LE(4);
        open.get(arrived.readUInt32LE(0))?.push(end > 8 ? arrived.subarray(8, end) : null);
        arrived = arrived.subarray(end);
      }
    });
  });
  await Promise.race([greeted, ended]);
  if (!far) throw new IntentcageError(`cannot reach ${name}: ${said.trim().split("\n").pop()}`);
  const [cwd, environ] = far;

  function dial(): Duplex {
    const number = next++;
    const connection = new Duplex({
      allowHalfOpen: false,
      read() {},
      write(data: Buffer, _, done) {
        for (let at = 0; at < data.length; at += PIECE) {
          const piece = data.subarray(at, at + PIECE);
          send(number, piece, piece.length, at + PIECE >= data.length ? done : undefined);
        }
      },
      destroy(problem, done) {
        open.delete(number);
        send(number, Buffer.alloc(0));
        done(problem);
      },
    });
    open.set(number, connection);
    send(number, Buffer.alloc(0), OPENED);
    return child.exitCode === null && child.signalCode === null ? connection : connection.destroy();
  }

  async function close() {
    child.stdin.end();
    await ended;
  }

  return { name, cwd: () => cwd, environ: () => environ, dial, close };
}
