// Sizes that the kernels fix at compile time. A checkpoint that has others is refused.

export const HADAMARD_BLOCK = 1024;
export const ATTENTION_HEAD = 256;
export const DELTA_HEAD = 128;
/** Of DFlash 2's attention. */
export const WINDOW_HEAD = 128;
export const CONV_TAPS = 4;
/** The most that the top-k op finds, and so the most candidates that DFlash 2 can choose among. */
export const MAX_TOP_K = 64;
