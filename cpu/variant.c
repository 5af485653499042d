// Every kernel, for one instruction set. The build compiles this file once for each, with VARIANT_<name>
// defined and KERNEL_TABLE naming the table.

#include "attention/attention.c"
#include "attention/attention_tiled.c"
#include "delta_net.c"
#include "draft.c"
#include "embed.c"
#include "matmul/dense_matmul.c"
#include "matmul/half_load.c"
#include "matmul/half_matmul.c"
#include "matmul/matmul_decode.c"
#include "matmul/matmul_prefill.c"
#include "matmul/repack.c"
#include "norm_project.c"
#include "probe.c"
#include "rotate.c"
#include "sample.c"
#include "select.c"
#include "vision.c"

// NEON's dot product does as much as a table's load and add.
#ifndef VARIANT_neon
#define HAS_TABLES
#include "matmul/matmul_tables.c"
#endif

#ifdef VARIANT_avx512vnni
#include "matmul/matmul_amx.c"
#endif

#define KERNEL(name, Params) {#name, sizeof(Params), name}
#define MATMULS(name)                                                    \
  KERNEL(name##_fast, MatmulParams), KERNEL(name##_exact, MatmulParams), \
      KERNEL(name##_fast_trits, MatmulParams), KERNEL(name##_exact_trits, MatmulParams)
#define HALVES(name, Params) \
  KERNEL(name##_exact, Params), KERNEL(name##_fast, Params) WITH_INTEGERS(, KERNEL(name##_packed, Params))

const Kernel KERNEL_TABLE[] = {
    KERNEL(repack, RepackParams),
    KERNEL(repack_trits, RepackParams),
    KERNEL(probe, ProbeParams),
    KERNEL(embed, EmbedParams),
    KERNEL(rotate_fast, RotateParams),
    KERNEL(rotate_exact, RotateParams),
    MATMULS(matmul_decode),
    MATMULS(matmul_prefill),
#ifdef VARIANT_avx512vnni
    MATMULS(matmul_prefill_amx),
#endif
#ifdef HAS_TABLES
    MATMULS(matmul_tables),
#endif
    HALVES(half_repack, HalfRepackParams),
    HALVES(half_fetch, HalfFetchParams),
    HALVES(half_embed, HalfEmbedParams),
    HALVES(half_matmul, HalfMatmulParams),
    KERNEL(half_narrow_fast, HalfMatmulParams),
    KERNEL(half_narrow_exact, HalfMatmulParams),
    KERNEL(norm_project, NormProjectParams),
    KERNEL(delta_net, DeltaNetParams),
    KERNEL(attention_prepare, AttentionParams),
    KERNEL(attention_attend_64, AttentionParams),
    KERNEL(attention_attend_128, AttentionParams),
    KERNEL(attention_attend_256, AttentionParams),
    KERNEL(attention_merge, AttentionParams),
    KERNEL(attention_tiled_64, AttentionParams),
    KERNEL(attention_tiled_128, AttentionParams),
    KERNEL(dense_arrange, DenseMatmulParams),
    KERNEL(dense_stream, DenseMatmulParams),
    KERNEL(dense_panel, DenseMatmulParams),
    KERNEL(norm, NormParams),
    KERNEL(block_conv, BlockConvParams),
    KERNEL(chain, ChainParams),
    KERNEL(accept_drafts, AcceptParams),
    KERNEL(sample, SampleParams),
    KERNEL(copy_rows, CopyRowsParams),
    KERNEL(top_k, TopKParams),
    KERNEL(layer_norm, LayerNormParams),
    KERNEL(linear_arrange, LinearParams),
    KERNEL(linear, LinearParams),
    KERNEL(patch_prepare, PatchAttentionParams),
    KERNEL(patch_attend_64, PatchAttentionParams),
    KERNEL(patch_attend_72, PatchAttentionParams),
    {NULL, 0, NULL},
};
