// Finds tool calls, of either format, in a reply's tokens as they come.
//
// A call that starts a line with the `<tool_call>` token is made at once, and its arguments stream. One that Markdown
// marks as a quotation is text, and so is one to a tool that was not declared. Any other is tentative, such as a call
// in mid-line or one that lacks its token. Those are made if only calls follow them, and are text if prose does.
//
// Only a few tags' worth of text is ever scanned twice, so the cost of a token does not grow with the reply.

import type { Rules } from "../rules.ts";
import { ArgumentWriter } from "./argument-writer.ts";
import { declaredName, headAt } from "./call-head.ts";
import { CUT, END, type Found, MAYBE, marked, nextTag, spelt, type Tag, tagAt } from "./call-tags.ts";
import { JsonCall } from "./json-call.ts";
import { Quotation } from "./quotation.ts";
import { XmlValue } from "./xml-value.ts";

export interface CallSink {
  text(text: string): void;
  call(name: string): void;
  arguments(json: string): void;
  callEnd(): void;
}

/** How often text may be read again after a value's possible end. Each time costs a pass over the rest. */
const MOST_REREADS = 64;
const LONGEST_START = 512;

interface Call {
  /** Undefined for a tool that was not declared, or is not known yet. */
  name: string | undefined;
  readonly tentative: boolean;
  /** All that it was written as. */
  source: string;
  /** Its arguments, unless they stream. */
  json: string;
  writer?: ArgumentWriter;
  body?: XmlValue | JsonCall;
}

export class CallReader {
  private held = "";
  private call: Call | undefined;
  private pendingCalls: { name: string; json: string }[] = [];
  /** What `pendingCalls` were written as, with the spaces after them. */
  private pendingSource = "";
  private readonly quotation = new Quotation();
  /** Closing tags that a model repeats or invents after a call are markup too. */
  private afterCall = false;
  /** Whether an opening tag has just passed as text, or the function block after one. */
  private quotedCall: "opened" | "inside" | undefined;

  /** In a thought, every call is tentative. */
  constructor(
    private readonly rules: Pick<Rules, "tools" | "callTokens" | "begun" | "forcedCall">,
    private readonly sink: CallSink,
    private readonly inThought = false,
  ) {
    // A call that is forced is no quotation, whatever it follows.
    if (!rules.forcedCall) this.quotation.push(rules.begun ?? "");
  }

  get hasPendingCalls(): boolean {
    return this.pendingCalls.length > 0;
  }

  /** The start of the call that is being read, or that may be beginning, as it was written. */
  get callStart(): string {
    const { call, held } = this;
    if (!call)
      return held.startsWith(marked("<tool_call>")) && this.quotation.setting !== "quoted" ? spelt(held) : "";
    return call.source.length < LONGEST_START ? spelt(call.source + held.slice(0, LONGEST_START)) : "";
  }

  /** Takes the text of one token. */
  push(token: string): void {
    this.held = this.rules.callTokens ? this.held + marked(token) : marked(this.held + token);
    this.readOn();
  }

  /** No more tokens will come. If the model `ended` its turn, closing tags may be missing. False if a call is cut. */
  finish(ended: boolean): boolean {
    this.held += ended ? END : CUT;
    this.readOn();
    for (let rereads = 0; rereads < MOST_REREADS && this.takePossibleEnd(ended); rereads++) this.readOn();
    const { call } = this;
    const rest = this.held.slice(0, -END.length);
    this.held = "";
    this.call = undefined;
    return !call || this.abandon(call, rest, ended);
  }

  /** The tentative calls turn out to be calls. */
  confirmPending(): void {
    for (const { name, json } of this.pendingCalls) {
      this.sink.call(name);
      this.sink.arguments(json);
      this.sink.callEnd();
    }
    this.pendingCalls = [];
    this.pendingSource = "";
  }

  /** They turn out to be text. */
  rejectPending(): void {
    const { pendingSource } = this;
    this.pendingCalls = [];
    this.pendingSource = "";
    if (pendingSource !== "") this.sink.text(spelt(pendingSource));
  }

  private readOn(): void {
    while (this.held !== "" && this.advance());
  }

  /** False once more text is needed. */
  private advance(): boolean {
    const { call } = this;
    if (!call) return this.readText();
    if (call.body instanceof JsonCall) return this.readJson(call, call.body);
    return call.body ? this.readValue(call, call.body) : this.readTag(call);
  }

  private readText(): boolean {
    const plain = this.held.search(this.afterCall ? /\S/ : /</);
    if (plain !== 0) return this.pass(plain < 0 ? this.held.length : plain);
    const tag = tagAt(this.held, 0);
    if (tag === MAYBE || tag?.kind === "end" || tag?.kind === "cut") return false;
    const closes = tag?.kind === "close" || tag?.kind === "closer";
    if (this.afterCall && (closes || this.held.startsWith("}"))) {
      const markup = this.take(tag?.end ?? 1);
      if (this.hasPendingCalls) this.pendingSource += markup;
      return true;
    }
    if (!tag) return this.pass(/^(<|[^<]+)/.exec(this.held)?.[0].length ?? 0);
    const begun = this.beginCall(tag);
    if (begun) return begun !== MAYBE;
    const { quotedCall } = this;
    this.pass(tag.end);
    if (tag.kind === "open" || tag.kind === "speltOpen") this.quotedCall = "opened";
    else if (tag.kind === "close" || tag.name === "tool_call") this.quotedCall = undefined;
    else if (tag.kind === "function" && quotedCall) this.quotedCall = "inside";
    return true;
  }

  private beginCall(tag: Tag): Found<true> {
    const { tools } = this.rules;
    const { setting } = this.quotation;
    const bare = tag.kind === "function" && setting === "action" && !this.quotedCall;
    if (!bare && (tag.kind !== "open" || setting === "quoted")) return undefined;
    const head = headAt(this.held, bare ? 0 : tag.end, tools);
    if (typeof head !== "object") return head;
    const name = head.name === undefined ? undefined : declaredName(head.name, tools);
    const tentative = bare || setting !== "action" || this.inThought;
    const call: Call = { name, tentative, source: this.take(head.end), json: "" };
    this.call = call;
    if (head.json) {
      call.body = new JsonCall(head.name);
      return true;
    }
    if (streams(call)) this.announce(call.name);
    call.writer = new ArgumentWriter(tools.get(name ?? ""), (json) => {
      if (streams(call)) this.sink.arguments(json);
      else call.json += json;
    });
    return true;
  }

  /** Between the parameters of an XML call. */
  private readTag(call: Call): boolean {
    const tag = nextTag(this.held, 0);
    if (tag === MAYBE || tag?.kind === "cut") return false;
    if (tag?.kind === "parameter" || tag?.kind === "closer" || tag?.kind === "close")
      call.source += this.take(tag.end);
    if (tag?.kind === "parameter") {
      call.writer?.begin(tag.name);
      call.body = new XmlValue(tag, (key) => call.writer?.wants(key) ?? false, streams(call));
    } else if (tag?.kind !== "closer") {
      call.writer?.close();
      this.endCall(call);
    }
    return true;
  }

  private readValue(call: Call, value: XmlValue): boolean {
    const { used, content, ended } = value.read(this.held);
    this.take(used);
    call.source += content;
    call.writer?.add(spelt(content));
    if (ended) this.endValue(call);
    return ended;
  }

  private endValue(call: Call): void {
    call.writer?.end();
    call.body = undefined;
  }

  private takePossibleEnd(ended: boolean): boolean {
    const { call } = this;
    if (!(call?.body instanceof XmlValue)) return false;
    const { text, ending } = call.body.remainder;
    if (!ending || (ending !== "closed" && !ended)) return false;
    this.held = text + this.held;
    this.endValue(call);
    return true;
  }

  private readJson(call: Call, body: JsonCall): boolean {
    const { used, ended } = body.read(this.held);
    call.source += this.take(used);
    if (!ended) return false;
    const { name = "", json = "" } = body.parsed() ?? {};
    call.name = declaredName(name, this.rules.tools);
    call.json = json;
    if (streams(call)) {
      this.announce(call.name);
      this.sink.arguments(json);
    }
    this.endCall(call);
    return true;
  }

  private announce(name: string): void {
    this.confirmPending();
    this.sink.call(name);
  }

  private endCall({ name, tentative, source, json }: Call): void {
    this.call = undefined;
    this.afterCall = name !== undefined;
    if (name === undefined) this.asText(source);
    else if (!tentative) this.sink.callEnd();
    else {
      this.pendingCalls.push({ name, json });
      this.pendingSource += source;
    }
  }

  /** False if the call was already begun for the client, and so stays unfinished. What was set aside is not sent, since it may be markup. */
  private abandon({ name, tentative, source, body }: Call, rest: string, ended: boolean): boolean {
    if (body instanceof JsonCall) {
      const begun = tentative || ended ? undefined : body.begun();
      const declared = begun && declaredName(begun.name, this.rules.tools);
      if (begun && declared) {
        this.announce(declared);
        if (begun.json !== "") this.sink.arguments(begun.json);
        return false;
      }
    } else if (name !== undefined && !tentative) return false;
    this.asText(source + (body instanceof XmlValue ? body.remainder.text : "") + rest);
    return true;
  }

  private asText(source: string): void {
    this.rejectPending();
    this.sink.text(spelt(source));
  }

  private pass(length: number): true {
    const text = this.take(length);
    this.quotation.push(text);
    if (text.trim() !== "") {
      this.afterCall = false;
      if (this.quotedCall === "opened") this.quotedCall = undefined;
      this.asText(text);
    } else if (this.hasPendingCalls) this.pendingSource += text;
    else this.sink.text(text);
    return true;
  }

  private take(length: number): string {
    const text = this.held.slice(0, length);
    this.held = this.held.slice(length);
    return text;
  }
}

function streams(call: Call): call is Call & { name: string } {
  return call.name !== undefined && !call.tentative;
}
