// Files that go with a message. A text file or a PDF becomes text here, so any model can read it.

import { element } from "./dom.ts";

export type Attachment =
  | { readonly type: "image"; readonly name: string; readonly url: string }
  | { readonly type: "text"; readonly name: string; readonly text: string };

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp"];
const MAX_TEXT_BYTES = 16e6;
const MAX_FILE_BYTES = 64e6;

function dataUrl(file: File): Promise<string> {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** UTF-8, or UTF-16 with its byte-order mark. */
export async function textOf(file: File): Promise<string> {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()];
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    if (!text.includes("\0")) return text.replace(/\r\n?/g, "\n");
  } catch {}
  throw new Error(
    `${file.name} is neither UTF-8 nor UTF-16 text. If it is a document, save it as text or PDF.`,
  );
}

async function pdfText(file: File): Promise<string> {
  const { extractText } = await import("unpdf");
  const { text: pages } = await extractText(new Uint8Array(await file.arrayBuffer())).catch(
    (cause: Error) => {
      throw new Error(
        `${file.name} cannot be read as a PDF (${cause.message}). Save it again without a password.`,
      );
    },
  );
  if (pages.every((page) => !page.trim()))
    throw new Error(`${file.name} has no text, so it may be a scan. Attach images of its pages.`);
  return pages.map((page, i) => `[Page ${i + 1}${page.trim() ? "" : " has no text"}]\n${page}`).join("\n\n");
}

export async function readAttachment(file: File): Promise<Attachment> {
  const { name, type, size } = file;
  const [isImage, isPdf] = [IMAGE_TYPES.includes(type), (await file.slice(0, 5).text()) === "%PDF-"];
  const limit = isImage || isPdf ? MAX_FILE_BYTES : MAX_TEXT_BYTES;
  if (size > limit) throw new Error(`${name} is over the limit of ${limit / 1e6} MB. Attach a part of it.`);
  if (isImage) return { type: "image", name, url: await dataUrl(file) };
  if (/^image\/(?!svg)/.test(type))
    throw new Error(`${name} is not a PNG, JPEG or WebP image. Save it as one.`);
  return { type: "text", name, text: await (isPdf ? pdfText(file) : textOf(file)) };
}

/** A message's content in the API. Without `images`, a note stands for each. */
export function contentOf(text: string, files: readonly Attachment[], images = true): string | object[] {
  const words = files.flatMap((file) => {
    if (file.type === "text") return `<file name=${JSON.stringify(file.name)}>\n${file.text}\n</file>`;
    return images ? [] : `[The image ${file.name} is left out.]`;
  });
  const whole = [...words, text].join("\n\n");
  const parts = files.flatMap((file) =>
    images && file.type === "image" ? { type: "image_url", image_url: { url: file.url } } : [],
  );
  return parts.length > 0 ? [...parts, { type: "text", text: whole }] : whole;
}

/** A file in a message. Its text can be unfolded, to see what the model was given. */
export function attachmentView(file: Attachment): HTMLElement {
  if (file.type === "image") return element("img", { src: file.url, alt: file.name });
  const body = element("pre", { tabIndex: 0 });
  const ontoggle = () => body.replaceChildren(file.text);
  return element("details", { className: "file", ontoggle }, [element("summary", {}, [file.name]), body]);
}
