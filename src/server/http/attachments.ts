import type { Part } from "../../chat/types.ts";
import { quote } from "../../util/json-file.ts";
import { unreadablePart } from "../api/parts.ts";
import { download, type Network } from "./download.ts";
import { Failure } from "./failure.ts";
import type { Limits } from "./limits.ts";

/** The images of one request. Those given by address are empty until `fetch` has run. */
export class Attachments {
  private readonly remote = new Map<string, { type: "image"; data: Uint8Array }>();
  /** The addresses that a user gave. One from a tool that fails stays empty, which the prompt then notes. */
  private readonly required = new Set<string>();

  /** Without a network, only data URLs are taken. */
  constructor(
    private readonly limits: Limits,
    private readonly network?: Network,
  ) {}

  /** An image `fromTool` is never refused: see `unreadablePart`. */
  fromBase64(text: string, fromTool = false): Part {
    try {
      const alphabet = /[-_]/.test(text) ? "base64url" : "base64";
      return { type: "image", data: Uint8Array.fromBase64(text, { alphabet }) };
    } catch {
      if (fromTool) return unreadablePart("damaged image", true);
      throw new Failure(400, `The image data ${quote(text)} is not base64. Encode the file's bytes again.`);
    }
  }

  fromUrl(url: string, fromTool = false): Part {
    const head = /^data:[^,]{0,200};base64,/i.exec(url);
    if (head)
      return this.fromBase64(
        url.slice(head[0].length).replace(/%(2B|2F|3D|0A|0D)/gi, decodeURIComponent),
        fromTool,
      );
    if (fromTool && (!this.network || !/^https?:\/\//i.test(url)))
      return unreadablePart("linked image", true);
    if (!fromTool) this.required.add(url);
    const remedy = "Send it as data:image/png;base64,...";
    if (!/^https?:\/\//i.test(url))
      throw new Failure(400, `The image URL ${quote(url)} cannot be read. ${remedy}`);
    if (!this.network)
      throw new Failure(
        400,
        `This server fetches an image only if it is started with --image-urls. ${remedy}`,
      );
    const part = this.remote.get(url) ?? { type: "image", data: new Uint8Array() };
    if (this.remote.set(url, part).size > this.limits.images)
      throw new Failure(400, `The request has more than ${this.limits.images} image URLs. Use data URLs.`);
    return part;
  }

  async fetch(signal: AbortSignal): Promise<void> {
    const { network, limits } = this;
    if (!network) return;
    await Promise.all(
      [...this.remote].map(async ([url, part]) => {
        part.data = await download(url, network, limits, signal).catch((error: unknown) => {
          if (this.required.has(url) || signal.aborted) throw error;
          return part.data;
        });
      }),
    );
  }
}
