import type { LogitsProcessor } from "../engine/request.ts";
import { Grammars } from "./grammar/grammar.ts";
import type { Emit } from "./output/answer.ts";
import { ReplyGuide } from "./output/reply-guide.ts";
import type { Rules, VocabularyOptions } from "./rules.ts";
import { Vocabulary } from "./vocabulary.ts";

/** Makes the guides that turn jobs' tokens into events. */
export class Replier {
  private readonly vocabulary: Vocabulary;
  private readonly grammars: Grammars;

  /** `model` is whatever `openCheckpoint` takes. */
  constructor(model: string, options: VocabularyOptions) {
    this.vocabulary = new Vocabulary(model, options);
    this.grammars = new Grammars(this.vocabulary);
  }

  /** The guide holds wasm memory until its `end` is called. It rejects a schema that it cannot hold a reply to. */
  async guide(rules: Rules, emit: Emit): Promise<LogitsProcessor> {
    const constraint =
      rules.schema &&
      (await this.grammars.constraint(rules.schema.json, rules.schema.begun, rules.cacheSalt));
    return new ReplyGuide(rules, this.vocabulary, emit, constraint);
  }
}
