import { preflight } from "../../track/ranked/preflight.ts";
import { environment } from "../../util/environment.ts";
import { defineScript, UsageError } from "./script.ts";

export default defineScript({
  name: "ranked-box-preflight",
  description: "Check that this box is fit for a ranked run",
  usage: ["tools/ranked-box-preflight.sh"],
  notes: [
    "It needs $MLXFAST_QWEN38_GOLDEN_DIR, $MLXFAST_BASELINE_WORKSPACE, $MLXFAST_BASELINE_CALIBRATION and macmon.",
    "See docs/track.md.",
  ],
  prefix: "ranked-box-preflight: REFUSING --",
  run(words, root) {
    if (words.length > 0) throw new UsageError("It takes no arguments.");
    for (const line of preflight(root, environment)) process.stdout.write(`ok  ${line}\n`);
    return 0;
  },
});
