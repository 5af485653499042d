/** Whether this program is an executable, as opposed to source that Bun runs. */
export const IS_COMPILED = Bun.main.startsWith("/$bunfs/");

/** The command that starts this program again, with the options that keep Bun from reading the folder's settings. */
export const SELF: readonly string[] = IS_COMPILED
  ? [process.execPath]
  : [process.execPath, ...process.execArgv, Bun.main];
