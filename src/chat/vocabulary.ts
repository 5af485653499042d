import { bytesSpelt } from "../weights/byte-level.ts";
import { readTokenizerFiles } from "../weights/text-files.ts";
import type { VocabularyOptions } from "./rules.ts";

/** What each token stands for. It holds no merges, so it loads much faster than a tokenizer. */
export class Vocabulary {
  /** Byte-level spellings, by id. Added tokens and padding have "". */
  readonly spellings: string[];
  readonly stopTokens: readonly number[];
  /** The added tokens, by their text. */
  readonly markers: ReadonlyMap<string, number>;
  private readonly known = new Map<number, Uint8Array>();

  /** `model` is whatever `openCheckpoint` takes. */
  constructor(model: string, { stopTokens, vocab }: VocabularyOptions) {
    const { model: ordinary, added_tokens: added } = readTokenizerFiles(model).definition;
    this.stopTokens = stopTokens;
    this.markers = new Map(added.map(({ id, content }) => [content, id]));
    this.spellings = new Array<string>(vocab).fill("");
    for (const spelling in ordinary.vocab) this.spellings[ordinary.vocab[spelling]] = spelling;
    for (const { id, content } of added) {
      this.spellings[id] = "";
      this.known.set(id, Buffer.from(content));
    }
    this.spellings.length = vocab;
  }

  get maskWords(): number {
    return Math.ceil(this.spellings.length / 32);
  }

  /** -1 if the vocabulary lacks it. */
  marker(text: string): number {
    return this.markers.get(text) ?? -1;
  }

  /** None for padding. */
  bytes(token: number): Uint8Array {
    return this.known.getOrInsertComputed(token, () => bytesSpelt(this.spellings[token] ?? ""));
  }

  /** The set of tokens that pass `test`, as `LogitsProcessor.allowed` gives it. */
  mask(test: (token: number) => boolean): Int32Array {
    const mask = new Int32Array(this.maskWords);
    for (let token = 0; token < this.spellings.length; token++) {
      if (test(token)) mask[token >> 5] |= 1 << token;
    }
    return mask;
  }
}
