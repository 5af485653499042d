import { isSurelyString, typedJson } from "./argument-value.ts";
import type { ParameterType, ParameterTypes } from "./tool-schema.ts";

const UNDECLARED: ParameterType = { types: [], itemTypes: [], required: false };

/** Writes the parameters of an XML call as one JSON object. Strings stream, and of a repeated key the first stands. */
export class ArgumentWriter {
  private readonly written = new Set<string>();
  private key = "";
  /** What has not been sent of the value. */
  private text = "";
  private state: "new" | "gathering" | "streaming" = "new";

  constructor(
    private readonly parameters: ParameterTypes | undefined,
    private readonly send: (json: string) => void,
  ) {}

  wants(key: string): boolean {
    return key !== this.key && !this.written.has(key) && this.parameters?.has(key) === true;
  }

  begin(key: string): void {
    this.key = key;
    this.text = "";
    this.state = "new";
  }

  /** A value's first newline is markup. */
  add(more: string): void {
    if (more === "") return;
    this.text += this.state === "new" ? more.replace(/^\n/, "") : more;
    if (this.state !== "streaming") {
      this.state = "gathering";
      if (this.written.has(this.key) || !isSurelyString(this.type, this.text.length)) return;
      this.state = "streaming";
      this.addMember('"');
    }
    if (this.text !== "") this.send(JSON.stringify(this.text).slice(1, -1));
    this.text = "";
  }

  end(): void {
    if (this.state === "streaming") this.send('"');
    const json = this.written.has(this.key) ? undefined : typedJson(this.text, this.type);
    if (json !== undefined) this.addMember(json);
  }

  close(): void {
    this.send(this.written.size === 0 ? "{}" : "}");
  }

  private get type(): ParameterType {
    return this.parameters?.get(this.key) ?? UNDECLARED;
  }

  private addMember(json: string): void {
    this.send(`${this.written.size === 0 ? "{" : ","}${JSON.stringify(this.key)}:${json}`);
    this.written.add(this.key);
  }
}
