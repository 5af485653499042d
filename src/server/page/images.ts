import { element } from "./dom.ts";

const TYPES = ["image/png", "image/jpeg", "image/webp"];

function dataUrl(file: File): Promise<string> {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** The images that will go with the next message. A click on one removes it. */
export class Tray {
  constructor(private readonly root: HTMLElement) {}

  async attach(files: readonly File[]): Promise<void> {
    for (const file of files) if (TYPES.includes(file.type)) this.add(await dataUrl(file));
    const other = files.find(({ type }) => !TYPES.includes(type));
    if (other) throw new Error(`${other.name} is not a PNG, JPEG or WebP image.`);
  }

  add(src: string): void {
    const button = element("button", { type: "button", title: "Remove" }, [
      element("img", { src, alt: "Remove image" }),
    ]);
    button.onclick = () => button.remove();
    this.root.append(button);
  }

  /** Empties the tray, and gives its data URLs. */
  take(): string[] {
    const urls = [...this.root.querySelectorAll("img")].map(({ src }) => src);
    this.root.replaceChildren();
    return urls;
  }
}
