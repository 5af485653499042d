import type { PlacedImage } from "../../engine/request.ts";
import type { Image } from "../../model/vision/image.ts";
import { PromptTooLong } from "../../util/errors.ts";
import type { Tokenizer } from "./tokenizer.ts";

/** Longer work is paused this often, so that the thread's other replies keep streaming. */
const SLICE_MS = 8;
const TYPICAL_TOKEN_LENGTH = 4;
/** Text with more characters than this for each token that there is room for is refused unread. */
const LONGEST_MEAN_TOKEN = 24;

/** One prompt's tokens, as they are gathered. It throws `PromptTooLong` as soon as there are more than `most`. */
export class PromptBuilder {
  readonly tokens: number[] = [];
  readonly images: PlacedImage[] = [];
  private unread = 0;
  private resumed = performance.now();

  constructor(
    private readonly tokenizer: Tokenizer,
    private readonly most: number,
    private readonly context: number,
    /** Part of the key of whatever is cached for this prompt. */
    readonly cacheSalt = "",
    readonly signal?: AbortSignal,
  ) {}

  /** Says how many characters are still to come, for the length that a refusal reports. */
  expect(characters: number): void {
    this.unread = characters;
    if (characters > LONGEST_MEAN_TOKEN * this.most) this.refuse(0);
  }

  /** The tokens of `text`, which are to be added next. `plain` gives the text between markers its final form. */
  async encode(text: string, plain = (between: string) => between): Promise<Int32Array> {
    const { tokenizer } = this;
    const tokens: number[] = [];
    let read = 0;
    for (const part of tokenizer.splitAtMarkers(text)) {
      const marker = tokenizer.markers.get(part);
      const pieces =
        marker === undefined
          ? tokenizer.encodePlain(plain(part), this.cacheSalt)
          : [{ tokens: [marker], read: part.length }];
      for (const piece of pieces) {
        for (const token of piece.tokens) tokens.push(token);
        read += piece.read;
        this.check(tokens.length, ((text.length - read) * tokens.length) / read);
        if (performance.now() - this.resumed > SLICE_MS) await this.pause();
      }
    }
    return Int32Array.from(tokens);
  }

  add(tokens: ArrayLike<number>): void {
    this.check(tokens.length);
    for (let i = 0; i < tokens.length; i++) this.tokens.push(tokens[i]);
  }

  addImage(image: Image, pad: number): void {
    this.images.push({ ...image, start: this.tokens.length });
    this.add(new Int32Array(image.rows * image.columns).fill(pad));
  }

  /** Throws if there is no room for `more` tokens. */
  check(more: number, expected = 0): void {
    if (this.tokens.length + more > this.most) this.refuse(more + expected);
  }

  private refuse(more: number): never {
    const estimate = this.tokens.length + more + this.unread / TYPICAL_TOKEN_LENGTH;
    throw new PromptTooLong(Math.round(estimate), this.context);
  }

  private async pause(): Promise<void> {
    await new Promise(setImmediate);
    this.signal?.throwIfAborted();
    this.resumed = performance.now();
  }
}
