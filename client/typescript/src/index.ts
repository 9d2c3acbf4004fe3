export { Client } from "./client.js";
export type { Command, Lease, Result, Undone, UndoOptions } from "./command.js";
export { FileError, IntentcageError, IntentRefused, LeaseEnded, StillRunning } from "./errors.js";
export type { FileInfo, Files } from "./files.js";
export type { Denial, LeaseEnd, Methods, Request, Snapshot, Step } from "./interface.js";
export type {
  Approve,
  CellOptions,
  Choice,
  CommandOptions,
  ForkOptions,
  RunOptions,
  SandboxOptions,
} from "./options.js";
export type { Cell, Interpreter, Sandbox, Shell, Stage } from "./sandbox.js";
export { type Duration, formatIntent, type Intent, intentOf } from "./values.js";
