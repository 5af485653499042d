const ALIGNMENT = 1024;

export interface Plan<V> {
  readonly offsets: Map<V, number>;
  readonly bytes: number;
}

/**
 * Places values in one arena so that no two that are alive together overlap. `uses` lists the values that
 * each step touches, and a value is alive from the first step that lists it to the last.
 */
export function planBuffers<V>(uses: readonly (readonly V[])[], sizeOf: (value: V) => number): Plan<V> {
  const lastUse = new Map<V, number>();
  for (const [step, values] of uses.entries()) for (const value of values) lastUse.set(value, step);

  const offsets = new Map<V, number>();
  let live: { value: V; begin: number; end: number }[] = [];
  let bytes = 0;
  for (const [step, values] of uses.entries()) {
    for (const value of values) {
      if (offsets.has(value)) continue;
      const size = Math.ceil(sizeOf(value) / ALIGNMENT) * ALIGNMENT;
      let begin = 0;
      let at = 0;
      for (; at < live.length && live[at].begin - begin < size; at++) begin = live[at].end;
      live.splice(at, 0, { value, begin, end: begin + size });
      offsets.set(value, begin);
      bytes = Math.max(bytes, begin + size);
    }
    live = live.filter(({ value }) => lastUse.get(value) !== step);
  }
  return { offsets, bytes };
}
