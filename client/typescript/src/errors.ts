export class IntentcageError extends Error {
  override name = this.constructor.name;
}

/** The rules do not grant an intent. */
export class IntentRefused extends IntentcageError {
  constructor(
    message: string,
    readonly intent: string,
    readonly rule: string,
  ) {
    super(message);
  }
}

export class LeaseEnded extends IntentcageError {}

/** The command did not end within the time that the caller would wait. It runs on. */
export class StillRunning extends IntentcageError {}

/** `code` is as in Node's own errors. A denial has EACCES. */
export class FileError extends IntentcageError {
  constructor(
    readonly code: string,
    readonly path: string,
    cause: string,
  ) {
    super(`${code}: ${cause}, ${JSON.stringify(path)}`);
  }
}

export function errorOf(name: string, told: Record<string, string | undefined>): IntentcageError {
  const message = told.message ?? name;
  if (name.endsWith(".IntentRefused")) return new IntentRefused(message, told.intent ?? "", told.rule ?? "");
  if (name.endsWith(".LeaseEnded")) return new LeaseEnded(message);
  return name.endsWith(".StillRunning") ? new StillRunning(message) : new IntentcageError(message);
}
