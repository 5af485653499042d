import { defineCommand } from "citty";
import { z } from "zod";
import { readJsonFile } from "../checkpoint/json-file.ts";

const Shard = z
  .string()
  .regex(/^[^/\\\p{Cc}]+\.safetensors$/u, "a shard is a .safetensors file in the same folder");
const Index = z.object({
  weight_map: z.record(z.string(), Shard).refine((map) => Object.keys(map).length > 0, "lists no tensors"),
});

export default defineCommand({
  meta: { name: "checkpoint-shards", description: "List the files that a safetensors index names" },
  args: {
    index: {
      type: "string",
      valueHint: "FILE",
      required: true,
      description: "A model.safetensors.index.json",
    },
  },
  run({ args }): void {
    const shards = new Set(Object.values(readJsonFile(args.index, Index, "bad_checkpoint").weight_map));
    process.stdout.write(`${[...shards].sort().join("\n")}\n`);
  },
});
