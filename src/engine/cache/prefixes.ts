// Which prefixes two jobs share, and which are worth a snapshot.

/** What identifies a job's state at any length. */
export interface Text {
  /** The prompt, then the reply so far. It only grows. */
  readonly tokens: readonly number[];
  readonly promptLength: number;
  readonly cacheSalt: string | undefined;
  readonly images: readonly { readonly start: number; readonly digest: string }[];
  readonly branchPoints: readonly number[];
}

/** A length at which prefill pauses for a snapshot. At a `fork`, two prompts are known to part. */
export interface Stop {
  readonly length: number;
  fork: boolean;
}

/** A stop saves too little to be made up this close to another. */
export const NEAR = 32;
/** A branch point within this many tokens of a prompt's end serves for the end. */
const REPLY_HEADER = 8;
const SPARSE_STEP = 4096;
const MOST_SPARSE = 3;

export function sharedLength(a: Text, b: Text): number {
  if (a.cacheSalt !== b.cacheSalt) return 0;
  let most = Math.min(a.tokens.length, b.tokens.length);
  if (a === b) return most;
  for (let i = 0; i < Math.max(a.images.length, b.images.length); i++) {
    const [ours, theirs] = [a.images.at(i), b.images.at(i)];
    if (ours?.start === theirs?.start && ours?.digest === theirs?.digest) continue;
    most = Math.min(most, ours?.start ?? most, theirs?.start ?? most);
    break;
  }
  const [x, y] = [a.tokens, b.tokens];
  let length = 0;
  while (length < most && x[length] === y[length]) length++;
  return length;
}

/** The first two and the last two of a job's branch points. A prompt's last token is always read again. */
export function usefulBranchPoints(points: readonly number[], promptLength: number): number[] {
  const usable = new Set(
    points.map((point) => Math.min(point, promptLength - 1)).filter((point) => point > 0),
  );
  return [...usable].sort((a, b) => a - b).filter((_, i) => i < 2 || i >= usable.size - 2);
}

/** Marks a fork at `length`, or at a stop shortly before it, and returns that stop. */
export function addFork(stops: Stop[], length: number): Stop {
  const stop = stops.findLast((near) => near.length <= length && near.length > length - NEAR) ?? {
    length,
    fork: true,
  };
  stop.fork = true;
  if (!stops.includes(stop)) stops.push(stop);
  stops.sort((a, b) => a.length - b.length);
  return stop;
}

/** The rising stops of a prompt that is read from `from` on, and that parts from an older one at `diverges`. */
export function stopsOf({ promptLength, branchPoints }: Text, from: number, diverges: number): Stop[] {
  const lengths = [...branchPoints];
  const add = (length: number, apart: number): void => {
    if (lengths.every((other) => Math.abs(other - length) >= apart)) lengths.push(length);
  };
  add(promptLength - 1, REPLY_HEADER);
  let step = SPARSE_STEP;
  while (promptLength - from > (MOST_SPARSE + 1) * step) step *= 2;
  for (let length = step * Math.ceil(from / step + 0.5); length < promptLength; length += step)
    add(length, step / 2);

  const stops = lengths
    .filter((length) => length > from)
    .sort((a, b) => a - b)
    .map((length) => ({ length, fork: false }));
  const fork = Math.min(diverges, promptLength - 1);
  if (fork >= from + NEAR) addFork(stops, fork);
  return stops;
}
