import { type Case, NO_ERROR, type Rig } from "./case.ts";

/** The columns and the values of each row's best, as two arrays. */
function topK(rig: Rig, x: Float32Array, rows: number, k: number): Float32Array[] {
  const pairs = rig.evaluate({ rows }, (g, input) => g.topK(input(x), k));
  const columns = new Int32Array(pairs.buffer);
  return [
    Float32Array.from({ length: rows * k }, (_, i) => columns[2 * i]),
    Float32Array.from({ length: rows * k }, (_, i) => pairs[2 * i + 1]),
  ];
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
    name: "pick rows",
    tolerance: NO_ERROR,
    run: (rig) => {
      const picks = { buffer: rig.buffer(Int32Array.of(9, 4, 0, 4)), offset: 4 };
      const x = rig.random.normals(5 * 2048);
      return [rig.evaluate({ rows: 5 }, (g, input) => g.pickRows(input(x), picks, 3))];
    },
  },
];
