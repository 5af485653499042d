/** Environment variables are passed in, so that a caller can give others than the process has. */
export type Environment = Readonly<Record<string, string | undefined>>;
