/** What the CUDA library reports of some cards. */
export const CARDS = {
  A100: { units: 108, sharedBytes: 166912 },
  "RTX 4090": { units: 128, sharedBytes: 101376 },
  H100: { units: 132, sharedBytes: 232448 },
};
