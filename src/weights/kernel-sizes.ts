// Sizes that the kernels fix at compile time. A checkpoint that has others is refused.

/** The inputs that a GPU's ternary matmul takes at once. Its matrices are padded to a multiple of this. */
export const K_TILE = 1024;
/** The sizes of Hadamard transform that a checkpoint may use. That of one point leaves its input alone. */
export const HADAMARD_BLOCKS = [1, 512, 1024, 2048, 4096] as const;
export type HadamardBlock = (typeof HADAMARD_BLOCKS)[number];
/** The head sizes of attention over the paged KV cache. */
export const ATTENTION_HEADS: readonly number[] = [64, 128, 256];
/** The widths of a BF16 or F16 model are multiples of this. */
export const HALF_INPUT_STEP = 64;
export const DELTA_HEAD = 128;
/** The head size of attention over a ring, which DFlash 2 uses. */
export const WINDOW_HEAD = 128;
export const CONV_TAPS = 4;
/** The most that the top-k op finds, and so the most candidates that DFlash 2 can choose among. */
export const MAX_TOP_K = 64;
