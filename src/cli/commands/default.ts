import { resolve } from "node:path";
import { defineCommand } from "citty";
import { checkName } from "../../llm/locate.ts";
import { modelSetting, storeModelSetting } from "../../llm/user-settings.ts";
import { environment } from "../../util/environment.ts";
import { refuseArgument } from "../../util/errors.ts";
import { isPresent } from "../../util/files.ts";
import { forTerminal } from "../terminal/reply-view.ts";

const AUTO = "auto";

export default defineCommand({
  meta: { name: "default", description: "Show or set the model that is used when none is named" },
  args: {
    name: {
      type: "positional",
      required: false,
      description: `Whatever --model takes, or ${AUTO} for a Bonsai that suits this machine`,
    },
  },
  run({ args }): void {
    const env = environment;
    const [text, extra] = args._;
    if (extra !== undefined) refuseArgument(`There is one default model. Leave out "${extra}".`);
    if (text === AUTO) storeModelSetting(env, undefined);
    else if (text) storeModelSetting(env, isPresent(resolve(text)) ? resolve(text) : checkName(text, env));
    if (text && env.MLXFAST_MODEL) process.stderr.write("MLXFAST_MODEL is set, and comes first.\n");
    process.stdout.write(`${forTerminal(modelSetting(env)?.model ?? AUTO)}\n`);
  },
});
