import { join } from "node:path";
import { DECLARATION_FILE, type Declaration, readDeclaration } from "../../track/declaration.ts";
import { locateTrack, readFixture } from "../../track/track.ts";
import { draftingName } from "../../track/worker/spec.ts";
import { environment } from "../../util/environment.ts";
import { refuseArgument } from "../../util/errors.ts";
import { isPresent } from "../../util/files.ts";
import { defineScript, UsageError } from "./script.ts";

const BAD_VERB = 2;

const VERBS: Readonly<Record<string, (declaration: Declaration) => string>> = {
  speculative: ({ drafting }) => (drafting ? "1\n" : "0\n"),
  decoder: ({ decoder }) => `${decoder}\n`,
  "draft-len": ({ drafting }) => `${drafting?.depth ?? 0}\n`,
  describe: ({ drafting }) => `${draftingName(drafting)}\n`,
  validate: () => "",
};

export default defineScript({
  name: "spec-declaration",
  description: `Check ${DECLARATION_FILE} and print what it declares`,
  usage: [`tools/spec-declaration.sh ${Object.keys(VERBS).join("|")}`],
  notes: [
    "speculative prints 1 or 0, decoder mtp or dflash, draft-len the depth, and describe all of that in a word.",
    "validate prints nothing. See docs/track.md.",
  ],
  prefix: "spec-declaration.sh: REFUSING --",
  run(words, root) {
    if (words.length !== 1 || !Object.hasOwn(VERBS, words[0])) {
      throw new UsageError(`"${words.join(" ")}" is not a verb.`, BAD_VERB);
    }
    const { SPEC_DECLARATION_MANIFEST: manifest, SPEC_DECLARATION_CONTRACT: contract } = environment;
    if (manifest && !isPresent(manifest)) {
      refuseArgument(
        `SPEC_DECLARATION_MANIFEST names ${manifest}, which does not exist. Correct it or unset it.`,
      );
    }
    const track = readFixture(contract || locateTrack(root).path);
    process.stdout.write(VERBS[words[0]](readDeclaration(manifest || join(root, DECLARATION_FILE), track)));
    return 0;
  },
});
