import { expect, test } from "bun:test";
import { listFiles } from "../../src/hub/hub-tree.ts";
import { loopbackServers } from "../setup/support.ts";

const serve = loopbackServers();

test("a listing whose pages never end is refused", async () => {
  const hub = await serve(({ response }) =>
    response.writeHead(200, { link: '</again>; rel="next"' }).end("[]"),
  );
  const listing = listFiles({ repository: "a/b", revision: "main" }, { HF_ENDPOINT: hub.url }, () => {});
  await expect(listing).rejects.toThrow("in a circle");
  expect(hub.requests).toHaveLength(2);
});
