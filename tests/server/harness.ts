import { startServer } from "../../src/server/server.ts";
import { scriptedModel } from "../support/scripted.ts";

/** A server on a free loopback port, over a scripted model. */
export function serving(script, { model: modelOptions, ...options } = {}) {
  const model = scriptedModel(script, modelOptions);
  const log = [];
  const server = startServer(model, { port: 0, log: (line) => log.push(line), ...options });
  return {
    ...server,
    model,
    runner: model.runner,
    log,
    post: (path, body, init = {}) =>
      fetch(server.url + path, {
        method: "POST",
        body: body?.constructor === Object ? JSON.stringify(body) : body,
        ...init,
      }),
    async [Symbol.asyncDispose]() {
      await model[Symbol.asyncDispose]();
      await server.drain();
    },
  };
}

/** A call as the model writes it. */
export function callText(name, values) {
  const parameters = Object.entries(values).map(
    ([key, value]) => `<parameter=${key}>\n${value}\n</parameter>\n`,
  );
  return `<tool_call>\n<function=${name}>\n${parameters.join("")}</function>\n</tool_call>`;
}

/** The JSON of each frame of an event stream. */
export function framesOf(text) {
  return [...text.matchAll(/^data: (\{.*)$/gm)].map(([, json]) => JSON.parse(json));
}

export async function until(condition) {
  while (!(await condition())) await Bun.sleep(2);
}
