// The chat page. Its sources are imported as files, so it is served alike from a checkout, a package or the executable,
// and a command that serves no page reads none of them.

import eventsource from "eventsource-parser?file" with { type: "file" };
import marked from "marked?file" with { type: "file" };
import unpdf from "unpdf?file" with { type: "file" };
import { basename } from "node:path";
import highlight from "@highlightjs/cdn-assets/es/highlight.min.js?file" with { type: "file" };
import { Hono } from "hono";
import { etag } from "hono/etag";
import idb from "idb/build/index.js?file" with { type: "file" };
import temmlFont from "temml/dist/Temml.woff2?file" with { type: "file" };
import temmlStyle from "temml/dist/Temml-Local.css?file" with { type: "file" };
import temml from "temml/dist/temml.mjs?file" with { type: "file" };
import pdfjs from "unpdf/pdfjs?file" with { type: "file" };
import app from "./page/app.ts?file" with { type: "file" };
import archive from "./page/archive.ts?file" with { type: "file" };
import attachments from "./page/attachments.ts?file" with { type: "file" };
import client from "./page/client.ts?file" with { type: "file" };
import code from "./page/code.ts?file" with { type: "file" };
import composer from "./page/composer.ts?file" with { type: "file" };
import dialect from "./page/dialect.ts?file" with { type: "file" };
import dom from "./page/dom.ts?file" with { type: "file" };
import html from "./page/index.html?file" with { type: "file" };
import markdown from "./page/markdown.ts?file" with { type: "file" };
import messageView from "./page/message-view.ts?file" with { type: "file" };
import monitor from "./page/monitor.ts?file" with { type: "file" };
import remedies from "./page/remedies.ts?file" with { type: "file" };
import scroll from "./page/scroll.ts?file" with { type: "file" };
import sections from "./page/sections.ts?file" with { type: "file" };
import settings from "./page/settings.ts?file" with { type: "file" };
import sidebar from "./page/sidebar.ts?file" with { type: "file" };
import store from "./page/store.ts?file" with { type: "file" };
import style from "./page/style.css?file" with { type: "file" };
import thread from "./page/thread.ts?file" with { type: "file" };
import tree from "./page/tree.ts?file" with { type: "file" };

const MODULES = {
  app,
  archive,
  attachments,
  client,
  code,
  composer,
  dialect,
  dom,
  markdown,
  "message-view": messageView,
  monitor,
  remedies,
  scroll,
  sections,
  settings,
  sidebar,
  store,
  thread,
  tree,
};

/** By the names under which they are imported. */
const LIBRARIES = {
  "@highlightjs/cdn-assets/es/highlight.min.js": highlight,
  // Version 3 is one file. Version 4 is several, and its exports hide all but the first.
  "eventsource-parser": eventsource,
  idb,
  marked,
  temml,
  unpdf,
  "unpdf/pdfjs": pdfjs,
};

const HEADERS = {
  "content-security-policy": [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    // Temml sets a few of its styles as attributes.
    "style-src-attr 'unsafe-inline'",
    "font-src 'self'",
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

const SCRIPT = "text/javascript; charset=utf-8";
const STYLE = "text/css; charset=utf-8";

function servedName(library: string): string {
  return `${basename(library, ".js")}.js`;
}

/** Points imports of libraries to where they are served. */
function linked(code: string): string {
  return code.replace(/(?<=from |import\()"([^"]+)"/g, (specifier, name) =>
    Object.hasOwn(LIBRARIES, name) ? `"./${servedName(name)}"` : specifier,
  );
}

function transpiled(source: string): string {
  return linked(new Bun.Transpiler({ loader: "ts", target: "browser" }).transformSync(source));
}

export function pageRoutes(): Hono {
  const routes = new Hono();
  function serve(path: string, type: string, file: string, convert?: (text: string) => string): void {
    routes.get(path, etag(), async () => {
      const body = convert ? convert(await Bun.file(file).text()) : await Bun.file(file).bytes();
      return new Response(body, { headers: { ...HEADERS, "content-type": type } });
    });
  }
  serve("/", "text/html; charset=utf-8", html);
  serve("/page/style.css", STYLE, style);
  serve("/page/temml.css", STYLE, temmlStyle);
  serve("/page/Temml.woff2", "font/woff2", temmlFont);
  for (const [name, file] of Object.entries(LIBRARIES))
    serve(`/page/${servedName(name)}`, SCRIPT, file, linked);
  for (const [name, file] of Object.entries(MODULES)) serve(`/page/${name}.ts`, SCRIPT, file, transpiled);
  return routes;
}
