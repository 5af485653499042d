// How each coding agent is pointed at a server for one run. Keys go in the environment or a private file, since any
// user can read a command line.

import { writeFileSync } from "node:fs";
import { join } from "node:path";

export interface Served {
  readonly url: string;
  readonly key: string;
  readonly model: string;
  readonly context: number;
  readonly vision: boolean;
}

interface Agent {
  readonly npmPackage: string;
  /** `folder` is private, and lasts for the run. */
  settings(served: Served, folder: string): { args: string[]; env: Record<string, string> };
}

const KEY_VARIABLE = "MLXFAST_API_KEY";

export const AGENTS = {
  claude: {
    npmPackage: "@anthropic-ai/claude-code",
    settings({ url, key, model, context }, folder) {
      const env = {
        ANTHROPIC_BASE_URL: url,
        ANTHROPIC_AUTH_TOKEN: key,
        ANTHROPIC_API_KEY: "",
        ANTHROPIC_MODEL: model,
        CLAUDE_CODE_MAX_CONTEXT_TOKENS: String(context),
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1",
        CLAUDE_CODE_USE_BEDROCK: "0",
        CLAUDE_CODE_USE_VERTEX: "0",
        CLAUDE_CODE_USE_FOUNDRY: "0",
      };
      // The user's settings outrank the environment, and could send the work to another provider. This file outranks them.
      const path = join(folder, "settings.json");
      writeFileSync(path, JSON.stringify({ env }), { flag: "wx", mode: 0o600 });
      return { args: ["--settings", path], env };
    },
  },
  codex: {
    npmPackage: "@openai/codex",
    settings({ url, key, model, context }) {
      const settings = {
        model,
        model_provider: "mlxfast",
        model_context_window: context,
        web_search: "disabled",
        "model_providers.mlxfast.name": "mlxfast",
        "model_providers.mlxfast.base_url": `${url}/v1`,
        "model_providers.mlxfast.wire_api": "responses",
        "model_providers.mlxfast.env_key": KEY_VARIABLE,
      };
      const args = Object.entries(settings).flatMap(([name, value]) => [
        "-c",
        `${name}=${JSON.stringify(value)}`,
      ]);
      return { args, env: { [KEY_VARIABLE]: key } };
    },
  },
  opencode: {
    npmPackage: "opencode-ai",
    settings({ url, key, model, context, vision }) {
      const entry = {
        name: model,
        limit: { context, output: Math.ceil(context / 4) },
        modalities: { input: ["text", ...(vision ? ["image"] : [])], output: ["text"] },
      };
      const provider = {
        npm: "@ai-sdk/openai-compatible",
        options: { baseURL: `${url}/v1`, apiKey: key },
        models: { local: entry },
      };
      const settings = {
        provider: { mlxfast: provider },
        enabled_providers: ["mlxfast"],
        model: "mlxfast/local",
        small_model: "mlxfast/local",
      };
      return { args: [], env: { OPENCODE_CONFIG_CONTENT: JSON.stringify(settings) } };
    },
  },
} as const satisfies Record<string, Agent>;
