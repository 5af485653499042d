import { Graph, rowsOf, tensor } from "../graph.ts";
import type { Region } from "../tensor.ts";
import { type Case, integerColumn, NO_ERROR, type Rig } from "./case.ts";

/** The columns and the values of each row's best, as two arrays. */
function topK(rig: Rig, x: Float32Array, rows: number, k: number): Float32Array[] {
  const pairs = rig.evaluate({ rows }, (g, input) => g.topK(input(x), k));
  return [integerColumn(pairs, 2, 0), Float32Array.from({ length: rows * k }, (_, i) => pairs[2 * i + 1])];
}

function topKCase(rows: number, width: number, k: number): Case {
  return {
    name: `top ${k} of ${rows} x ${width}, with ties`,
    large: width > 10000,
    tolerance: NO_ERROR,
    run: (rig) => {
      const x = rig.random.normals(rows * width).map((value) => Math.round(4 * value) / 4);
      // The first row has no positive entry, so that both zeros are among its best.
      for (let i = 0; i < width; i++) x[i] = x[i] === 0 ? x[i] : -Math.abs(x[i]);
      x[x.length - 1] = 9;
      return topK(rig, x, rows, k);
    },
  };
}

export const SELECT_CASES: readonly Case[] = [
  topKCase(2, 1003, 1),
  topKCase(3, 5000, 8),
  topKCase(2, 70, 64),
  topKCase(2, 248320, 20),
  topKCase(3, 151669, 20),
  topKCase(1, 70001, 64),
  {
    name: "the best entries lie in a few lanes' shares",
    tolerance: NO_ERROR,
    run: (rig) => {
      const x = rig.random.normals(2 * 4099).map((value, i) => ((i % 4099) % 256 < 120 ? value + 50 : value));
      return topK(rig, x, 2, 31);
    },
  },
  {
    name: "a NaN of either sign ranks first",
    tolerance: NO_ERROR,
    run: (rig) => {
      const x = rig.random.normals(2 * 300);
      const bits = new Uint32Array(x.buffer);
      [bits[77], bits[300 + 200]] = [0x7fc00000, 0xffc00000];
      return topK(rig, x, 2, 2).slice(0, 1);
    },
  },
  {
    name: "accept: up to the first draft that was not chosen",
    tolerance: NO_ERROR,
    run: (rig) => {
      const x = rig.random.normals(17 * 9);
      const best = topK(rig, x, 17, 1)[0];
      const cases = [[16], [16, 0], [16, 15], [16, 3, 9], [2, 2], [1]];
      return cases.map(([drafts, ...wrong]) => {
        const tokens = rig.integers([0, ...best.map((token, i) => token + Number(wrong.includes(i)))]);
        const out = rig.evaluate({ rows: 17 }, (g, input) => g.accept(g.topK(input(x), 2), tokens, drafts));
        return integerColumn(out, 1, 0);
      });
    },
  },
  {
    name: "reads and writes between queued programs take effect in order",
    tolerance: NO_ERROR,
    run: (rig) => {
      const { backend, random } = rig;
      const width = 4096;
      const [a, b, c, d] = [0, 1, 2, 3].map(() => ({ buffer: rig.buffer(random.normals(width)), offset: 0 }));
      const copier = (from: Region, to: Region) => {
        const g = new Graph();
        g.copyRows({ place: from, stride: 0, column: 0 }, { place: to, stride: 0, column: 0 }, 1, width);
        return backend.compile(g);
      };
      using first = copier(a, b);
      using second = copier(c, d);
      const read = (from: Region) => backend.read(from, new Float32Array(width));
      return [a, c, undefined].flatMap((overwritten) => {
        for (const source of [a, c]) backend.write(source, random.normals(width));
        first.submit();
        second.submit();
        if (overwritten) backend.write(overwritten, random.normals(width));
        return [b, a, d, c].map(read);
      });
    },
  },
  {
    name: "copy rows: gather, concatenate, scatter and skip",
    tolerance: NO_ERROR,
    run: (rig) => {
      const [x, y] = [rig.random.normals(5 * 2048), rig.random.normals(5 * 3)];
      const pool = { buffer: rig.buffer(rig.random.normals(50)), offset: 8 };
      const gathered = rig.evaluate({ rows: 5 }, (g, input) =>
        g.gather(g.concat([input(y), input(x)]), rig.integers([4, 0, 4]), 3),
      );
      const moved = rig.evaluate({ rows: 5 }, (g, input) => {
        const scattered = { place: pool, stride: 7, column: 2, indices: rig.integers([3, -1, 0, 5]) };
        g.copyRows({ ...rowsOf(input(y)), column: 1, indices: rig.integers([1, 2, -1, 4]) }, scattered, 4, 2);
        const out = tensor(1, 48);
        g.copyRows({ place: pool, stride: 0, column: 0 }, rowsOf(out), 1, 48);
        return out;
      });
      return [gathered, moved];
    },
  },
];
