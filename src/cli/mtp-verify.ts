import { defineScript } from "./script.ts";

export default defineScript({
  name: "mtp-verify",
  description: "Refused, as on the track: the benchmark checks drafted tokens",
  usage: ["./benchmark.sh --local-iterate --mtp-depth N"],
  prefix: "mtp-verify:",
  run() {
    throw new Error("The track has retired this command. Run ./benchmark.sh --local-iterate --mtp-depth N.");
  },
});
