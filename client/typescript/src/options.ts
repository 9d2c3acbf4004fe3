import type * as wire from "./interface.js";
import type { Duration, Intent } from "./values.js";

export interface CommandOptions {
  intents?: Intent[];
  /** Add the intents that the command line seems to need. */
  infer?: boolean;
  /** With infer: what the model said before it chose the command. */
  reasoning?: string;
  /** In a sandbox with a name: it runs on without this client, and `output` gives what it writes. */
  detach?: boolean;
  /** From the workspace. */
  cwd?: string;
  env?: Record<string, string>;
  timeout?: Duration;
  /** A terminal of 24 rows and 80 columns, or of this size. */
  terminal?: boolean | wire.TerminalSize;
  mergeOutput?: boolean;
  freshHome?: boolean;
  onlyDeclared?: boolean;
  /** Values to leave out of the log. */
  secrets?: string[];
  /** A W3C traceparent, for the log. */
  trace?: string;
}

export interface RunOptions extends CommandOptions {
  input?: string | Uint8Array;
  maxOutput?: number;
  /** Kills the command. */
  signal?: AbortSignal;
}

/**
 * true or "once" allows this request, and "sandbox" or "workspace" its like too. undefined leaves it to others.
 * Where a program has opened a secret, true, false and "placeholders" hold for the sandbox.
 */
export type Choice = boolean | "once" | "sandbox" | "workspace" | ChoiceOnUse | undefined;
type ChoiceOnUse = "placeholders" | "workspace-placeholders" | "workspace-no";
export type Approve = (request: wire.Request) => Choice | Promise<Choice>;

export interface CellOptions extends Pick<CommandOptions, "intents" | "secrets" | "trace"> {
  /** It gets leases on use. */
  infer?: boolean;
  /** Interrupts the cell, as `signal` does. The variables stay. */
  timeout?: Duration;
  signal?: AbortSignal;
}

export type ForkOptions = Pick<
  SandboxOptions,
  "name" | "idle" | "session" | "mandate" | "task" | "approve" | "env" | "memory" | "cpus" | "lifetime"
>;

export interface SandboxOptions {
  /** The intents that the user allows in advance. Never put a model's choice here. */
  mandate?: Intent[];
  /** The user's own words. The hosts of the URLs in it join the mandate. */
  task?: string;
  /** More folders that are treated as the workspace is or, with `:ro` at the end, only shown. */
  addDirs?: string[];
  /** Ports of the host that answer as `localhost`, and Unix sockets by their paths. */
  hostPorts?: Array<number | string>;
  approve?: Approve;
  /** It outlasts this client, until it has been idle for `idle`. */
  name?: string;
  idle?: Duration;
  /** Ties it to the other sandboxes of one task, in the log and the history. */
  session?: string;
  /** In place of the host's system: `python:3.12`, or by its absolute path `oci:DIR:TAG` or `FILE.tar`. */
  image?: string;
  /** By default what the rules require, or the first. */
  isolation?: "namespace" | "vm" | "wasm";
  /** Makes it a machine, with this folder of the image as its workspace. "." is the image's own WORKDIR. */
  workdir?: string;
  /** One of the image's users, such as "root". */
  user?: string;
  /** The id of the snapshot whose image, files and labels it starts with. */
  snapshot?: string;
  env?: Record<string, string>;
  /** In bytes. Like `cpus` and `lifetime`, it can be no more than the rules allow. */
  memory?: number;
  cpus?: number;
  /** It ends after so long, with its files, unless it is renewed. */
  lifetime?: Duration;
  stage?: boolean | string;
  log?: string;
  cache?: boolean;
}
