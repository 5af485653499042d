/** What the CUDA library reports of some GPUs. */
export const GPUS = {
  A100: { kernels: "sm_80", units: 108, clusters: 0, sharedBytes: 166912, peakBytesPerSecond: 2039e9 },
  "RTX 4090": { kernels: "sm_80", units: 128, clusters: 0, sharedBytes: 101376, peakBytesPerSecond: 1008e9 },
  H100: { kernels: "sm_90a", units: 132, clusters: 30, sharedBytes: 232448, peakBytesPerSecond: 3352e9 },
};
