// The thread that reads one PDF for pdf.ts.

import { extractText, getDocumentProxy } from "unpdf";
import { messageOf } from "../../util/errors.ts";

declare const self: Worker;

self.onmessage = async ({ data }: MessageEvent<Uint8Array>) => {
  try {
    const document = await getDocumentProxy(data, { verbosity: 0, stopAtErrors: true });
    self.postMessage({ pages: (await extractText(document)).text });
  } catch (error) {
    self.postMessage({ fault: messageOf(error) });
  }
};
