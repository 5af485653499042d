// Which checks an op's kernels must pass before the first program that has it. Each gate stands alone, so a
// fault in the vision kernels does not stop a text run, and a run builds only the pipelines that it uses.

import { ATTENTION_CASES } from "../../graph/conformance/attention.ts";
import type { Case } from "../../graph/conformance/case.ts";
import { DELTA_NET_CASES } from "../../graph/conformance/delta-net.ts";
import { DENSE_CASES, DFLASH_CASES, NORM_CASE } from "../../graph/conformance/draft.ts";
import { HALF_CASES } from "../../graph/conformance/half.ts";
import { LINEAR_CASES } from "../../graph/conformance/linear.ts";
import { SAMPLE_CASES } from "../../graph/conformance/sample.ts";
import { SELECT_CASES } from "../../graph/conformance/select.ts";
import { SHARED_NORM } from "../../graph/conformance/self-test.ts";
import { VISION_CASES } from "../../graph/conformance/vision.ts";
import type { AttentionOp, HadamardBlock, Op } from "../../graph/ops.ts";
import { FUSED_PROJECTION, fusedMerges, type Under, variantChecks } from "./checks.ts";
import { ATTENTION_FAMILIES, type Family, INT8_FAMILIES, MATMUL_FAMILIES } from "./variants.ts";

export interface Gate {
  /** The kernels, for messages. Two gates of one name have the same checks. */
  readonly name: string;
  /** The kinds of work whose chosen variants it runs. */
  readonly families: readonly Family[];
  checks(under: Under): readonly Case[];
}

function quick(cases: readonly Case[]): Case[] {
  return cases.filter(({ large }) => !large);
}

function plain(name: string, cases: readonly Case[]): Gate {
  return { name, families: [], checks: () => quick(cases) };
}

const TERNARY: Gate = {
  name: "ternary matmul",
  families: [...MATMUL_FAMILIES, ...INT8_FAMILIES],
  checks: (under) => [
    ...quick(LINEAR_CASES).filter(({ block }) => block === undefined),
    SHARED_NORM,
    FUSED_PROJECTION,
    ...MATMUL_FAMILIES.flatMap((family) => variantChecks(family, under)),
  ],
};

/** No case of a wide block is quick, but those against the reference have few rows and outputs. */
function hadamard(block: HadamardBlock): Gate[] {
  const checks = () => LINEAR_CASES.filter((entry) => entry.block === block && "run" in entry);
  return block === 1024 ? [] : [{ name: `Hadamard (blocks of ${block})`, families: [], checks }];
}

function attention({ weights: { headDim }, cache: { bits } }: AttentionOp): Gate {
  return {
    name: `attention (head size ${headDim}, ${bits}-bit KV)`,
    families: ATTENTION_FAMILIES,
    checks: (under) => [
      ...quick(ATTENTION_CASES).filter((entry) => entry.headDim === headDim && entry.kvBits === bits),
      ...ATTENTION_FAMILIES.flatMap((family) => variantChecks(family, under, bits, headDim)),
    ],
  };
}

function fusedMerge({ weights: { headDim }, cache: { bits } }: AttentionOp): Gate {
  const name = `attention's fused merge (head size ${headDim}, ${bits}-bit KV)`;
  return { name, families: [], checks: () => fusedMerges(bits, headDim) };
}

const DENSE_FAMILIES: readonly Family[] = ["dense", "quantised"];

const DENSE: Gate = {
  name: "drafter matmul",
  families: DENSE_FAMILIES,
  checks: (under) => [
    ...quick(DENSE_CASES),
    ...DENSE_FAMILIES.flatMap((family) => variantChecks(family, under)),
  ],
};

export function gatesOf(op: Op, next: Op | undefined): Gate[] {
  switch (op.kind) {
    case "embed":
    case "rotate":
      return [TERNARY, ...hadamard(op.rotation.block)];
    case "matmul":
    case "normProject":
      return [TERNARY];
    case "halfEmbed":
    case "halfMatmul":
      return [plain("BF16 and F16 matmul", HALF_CASES)];
    case "deltaNet":
      return [{ ...plain("delta net", DELTA_NET_CASES), families: ["delta"] }];
    case "attention":
      return next?.kind === "rotate" ? [attention(op), fusedMerge(op)] : [attention(op)];
    case "topK":
    case "copyRows":
    case "accept":
      return [plain("top-k and copy", SELECT_CASES)];
    case "sample":
      return [plain("sampling", SAMPLE_CASES)];
    case "norm":
      return [plain("RMSNorm", [NORM_CASE])];
    case "denseMatmul":
      return [DENSE];
    case "blockConv":
    case "windowAttention":
    case "chain":
      return [plain("DFlash", DFLASH_CASES)];
    case "layerNorm":
    case "linear":
    case "patchAttention":
      return [plain("vision", VISION_CASES)];
  }
}
