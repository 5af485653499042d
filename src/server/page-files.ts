// The chat page. Its sources are held as text, so it is served alike from a checkout, a package or the executable.

import marked from "marked?text" with { type: "text" };
import { Hono } from "hono";
import app from "./page/app.ts?text" with { type: "text" };
import client from "./page/client.ts?text" with { type: "text" };
import dom from "./page/dom.ts?text" with { type: "text" };
import images from "./page/images.ts?text" with { type: "text" };
import html from "./page/index.html?text" with { type: "text" };
import markdown from "./page/markdown.ts?text" with { type: "text" };
import reply from "./page/reply.ts?text" with { type: "text" };
import style from "./page/style.css?text" with { type: "text" };

const MODULES = { app, client, dom, markdown, images, reply };

const HEADERS = {
  "content-security-policy": [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
  ].join("; "),
  "x-content-type-options": "nosniff",
  "referrer-policy": "same-origin",
  "cache-control": "no-cache",
};

function browserModule(source: string): string {
  const code = new Bun.Transpiler({ loader: "ts", target: "browser" }).transformSync(source);
  return code.replace('from "marked"', 'from "./marked.js"');
}

export function pageRoutes(): Hono {
  const routes = new Hono();
  const serve = (path: string, type: string, text: () => string) =>
    routes.get(path, (c) => c.body(text(), 200, { ...HEADERS, "content-type": `${type}; charset=utf-8` }));
  serve("/", "text/html", () => html);
  serve("/page/style.css", "text/css", () => style);
  serve("/page/marked.js", "text/javascript", () => marked);
  for (const [name, source] of Object.entries(MODULES))
    serve(`/page/${name}.ts`, "text/javascript", () => browserModule(source));
  return routes;
}
