/** Matmuls that take two passes at once on an H100. Between them they have ragged tiles, rounds and passes. */
export const WIDE_MATMULS = [
  ["fast", { rows: 256, inputs: 3072, outputs: [3165, 3165], prologue: "norm", epilogue: "gateUp" }],
  ["fast", { rows: 60, inputs: 9216, outputs: [5110], prologue: "norm", epilogue: "residual" }],
  ["fast", { rows: 200, inputs: 1024, outputs: [6330], epilogue: "residual" }],
  ["exact", { rows: 100, inputs: 2048, outputs: [6330], prologue: "norm", epilogue: "residual" }],
  ["exact", { rows: 256, inputs: 2560, block: 512, outputs: [4000, 4000], epilogue: "gateUp" }],
];

/** Facts under which clusters take any wide matmul, in several rounds. */
export const MOSTLY_CLUSTERS = { units: 8, clusters: 16 };
