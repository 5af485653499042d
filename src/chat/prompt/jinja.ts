// A chat template is a program from a downloaded file, and the library sets no limit on what it may do. Time and
// memory are watched between its steps, and a step that could make too much at once is refused before it runs.

import { heapSize } from "bun:jsc";
import { Environment, Interpreter, Template } from "@huggingface/jinja";
import { checkSize, growthOf, ITEM_SIZE, overLimit, PIECE_SIZE, sizeOf, type Value } from "./jinja-sizes.ts";

export const MAX_SOURCE_LENGTH = 1_000_000;
export const MAX_RENDER_MS = 10_000;
export const MAX_RENDER_BYTES = 2 ** 28;
/** Measuring the heap takes longer than most turns do. */
const MEASURE_EVERY_MS = 5;

const CLOCK = new Template("{{ strftime_now(format) }}");

/** What the library gives a template when it runs one itself. */
const GLOBALS = {
  true: true,
  false: false,
  none: null,
  True: true,
  False: false,
  None: null,
  range,
  strftime_now(format: string): string {
    checkSize(format.length * ITEM_SIZE);
    return CLOCK.render({ format });
  },
  raise_exception(message: string): never {
    throw new Error(message);
  },
};

export class BoundedTemplate {
  private readonly program: Template["parsed"];

  constructor(
    source: string,
    private readonly limits = { ms: MAX_RENDER_MS, bytes: MAX_RENDER_BYTES },
  ) {
    if (source.length > MAX_SOURCE_LENGTH) throw overLimit(`${MAX_SOURCE_LENGTH} characters of source`);
    this.program = new Template(source).parsed;
  }

  render(variables: Record<string, unknown>): string {
    const scope = new Environment();
    for (const [name, value] of Object.entries({ ...GLOBALS, ...variables })) scope.set(name, value);
    return String(new BoundedInterpreter(scope, this.limits).evaluate(this.program, scope).value);
  }
}

interface Node {
  readonly type: string;
  readonly value?: unknown;
  readonly object?: Node;
  readonly property?: Node;
  readonly callee?: Node;
  readonly args?: readonly Node[];
}

/** The library's declarations keep all but `evaluate` private. */
const OpenInterpreter = Interpreter as unknown as new (
  scope: Environment,
) => {
  evaluate(node: Node | undefined, scope: Environment): Value;
  evaluateArguments(args: readonly Node[], scope: Environment): [Value[], Map<string, Value>];
  applyFilter(operand: Value, filter: Node, scope: Environment): Value;
  renderBlock(statements: readonly Node[], scope: Environment): string;
};

/** Stands for what has been evaluated here, so that the library does not evaluate it again. */
const known = (value: unknown): Node => ({ type: "Known", value });

class BoundedInterpreter extends OpenInterpreter {
  private readonly began = performance.now();
  private measured = this.began;
  private heapBefore: number | undefined;

  constructor(
    scope: Environment,
    private readonly limits: { ms: number; bytes: number },
  ) {
    super(scope);
  }

  override evaluate(node: Node | undefined, scope: Environment): Value {
    if (node?.type === "Known") return node.value as Value;
    this.watch();
    const result = node?.type === "MemberExpression" ? this.member(node, scope) : super.evaluate(node, scope);
    checkSize(sizeOf(result));
    return result;
  }

  /** Literal text is never evaluated. */
  override renderBlock(statements: readonly Node[], scope: Environment): string {
    this.watch();
    const text = super.renderBlock(statements, scope);
    checkSize(text.length);
    return text;
  }

  override evaluateArguments(args: readonly Node[], scope: Environment): [Value[], Map<string, Value>] {
    if (args[0]?.type !== "KnownArguments") return super.evaluateArguments(args, scope);
    return args[0].value as [Value[], Map<string, Value>];
  }

  override applyFilter(operand: Value, filter: Node, scope: Environment): Value {
    const growth = growthOf((filter.callee ?? filter).value);
    if (!growth) return super.applyFilter(operand, filter, scope);
    const [positional, named] = this.evaluateArguments(filter.args ?? [], scope);
    checkSize(growth(operand, [...positional, ...named.values()]));
    const args = [{ type: "KnownArguments", value: [positional, named] }];
    return super.applyFilter(operand, { ...filter, args }, scope);
  }

  private member(node: Node, scope: Environment): Value {
    const object = this.evaluate(node.object, scope);
    const isText = typeof object.value === "string";
    if (isText && node.property?.type === "SliceExpression") checkSize(sizeOf(object) * PIECE_SIZE);
    const result = super.evaluate({ ...node, object: known(object) }, scope);
    const method = result.value;
    if (!isText || typeof method !== "function") return result;
    const growth = growthOf([...object.builtins].find(([, builtin]) => builtin === result)?.[0]);
    if (!growth) return result;
    const checked = (args: Value[]): Value => {
      checkSize(growth(object, args));
      return method(args);
    };
    return Object.create(result, { value: { value: checked } });
  }

  /** The heap's size is that at the last collection, garbage included, so a refusal collects first. */
  private watch(): void {
    const { ms, bytes } = this.limits;
    const now = performance.now();
    if (now - this.began > ms) throw overLimit(`${ms / 1000} s`);
    if (now - this.measured < MEASURE_EVERY_MS) return;
    this.measured = now;
    this.heapBefore ??= heapSize();
    if (heapSize() - this.heapBefore <= bytes) return;
    Bun.gc(true);
    if (heapSize() - this.heapBefore > bytes) throw overLimit(`${bytes / 2 ** 20} MiB of memory`);
  }
}

function range(first: number, last?: number, step = 1): number[] {
  const [start, stop] = last === undefined ? [0, first] : [first, last];
  if (step === 0) throw new Error("The step of a range is zero.");
  const length = Math.ceil((stop - start) / step);
  checkSize(length * ITEM_SIZE);
  return Array.from({ length }, (_, i) => start + i * step);
}
