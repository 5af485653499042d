// Sizes that the kernels fix at compile time. A checkpoint that has others is refused.

export const HADAMARD_BLOCK = 1024;
export const ATTENTION_HEAD = 256;
export const DELTA_HEAD = 128;
/** Of DFlash 2's attention. */
export const WINDOW_HEAD = 128;
export const CONV_TAPS = 4;
