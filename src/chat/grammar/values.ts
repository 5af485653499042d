// JSON schemas as rules. llguidance has its own translation, but it drops a key that comes out of order, cannot write
// 1e-7 within bounds, and takes `propertyNames`, sets and lookaheads for errors. What is not regular or context-free,
// such as `not` and `if`, is left to validation. Undefined stands for a rule that no value fits.

import { isObject } from "../request.ts";
import { either, type Lark, literal, repeated, SET_PROBE } from "./lark.ts";
import { type Members, membersRule } from "./members.ts";
import { numberRule } from "./numbers.ts";
import { keysOf } from "./objects.ts";
import type { Node, Schema, Subschema } from "./schema.ts";
import { boundsOf, constantsOf, type Shape, shapesOf, typesOf, withFewListed } from "./shapes.ts";
import { Strings } from "./strings.ts";

/** Spaces are bounded, so that a model cannot fill its reply with them. */
const GAP = String.raw`[ \t\r\n]{0,64}`;
const OBJECT = { open: String.raw`/\{${GAP}/`, comma: `/ ?,${GAP}/`, close: String.raw`/${GAP}\}/` };
const ARRAY = { ...OBJECT, open: String.raw`/\[${GAP}/`, close: String.raw`/${GAP}\]/` };
const COLON = `/ ?:${GAP}/`;
const QUOTE = literal('"');
const NOTHING = "/a/ & /b/";
/** A higher bound on an array's length is left to validation. */
const MOST_COUNTED_ITEMS = 10_000;
/** The largest list of constants for which a set's items are kept apart. */
const LARGEST_SET = 54;

/** How the members of an object are written. */
export interface Notation {
  readonly marks: Members["marks"];
  readonly keys: Strings;
  /** `key` is an expression of terminals. */
  member(key: string, value: readonly Subschema[]): string | undefined;
}

export class Values {
  private readonly strings: Strings;
  private readonly json: Notation;
  private readonly ids = new Map<Node, number>();
  private readonly rules = new Map<string, string | undefined>();

  /** With `keepOrder`, required keys come in the schema's order. Other keys may come anywhere. */
  constructor(
    private readonly lark: Lark,
    private readonly schema: Schema,
    private readonly keepOrder: boolean,
  ) {
    this.strings = new Strings(lark, true);
    this.json = {
      marks: OBJECT,
      keys: this.strings,
      member: (key, subschemas) => {
        const value = this.fitting(subschemas);
        return value && `${this.quoted(key)} ${COLON} ${value}`;
      },
    };
  }

  anyOf(shapes: readonly Shape[]): string | undefined {
    // Among several kinds of object, a fixed order would let the first key choose the wrong kind.
    const ordered =
      this.keepOrder && shapes.filter((shape) => typesOf(shape).includes("object")).length === 1;
    const body = either(shapes.map((shape) => this.ruleOf(shape, ordered)));
    return body && this.lark.rule(body);
  }

  /** The shape's values, but for the strings among them. */
  otherThanStrings(shape: Shape, ordered = false): string | undefined {
    const constants = constantsOf(this.schema, shape);
    const fractions =
      constants?.some((value) => typeof value === "number" && !Number.isInteger(value)) ?? false;
    if (constants)
      return either(constants.map((value) => typeof value !== "string" && this.constant(value, fractions)));
    return either(
      typesOf(shape).map((type) => {
        if (type === "object") return this.object(shape, this.json, ordered);
        if (type === "array") return this.array(shape);
        if (type === "number" || type === "integer") return numberRule(this.lark, shape, type === "integer");
        return { null: '"null"', boolean: '"true" | "false"', string: undefined }[type];
      }),
    );
  }

  /** The text of the shape's strings, as a terminal. */
  stringsOf(shape: Shape, strings: Strings): string | undefined {
    const constants = constantsOf(this.schema, shape);
    if (!constants) return typesOf(shape).includes("string") ? strings.fitting(shape) : undefined;
    const body = either(constants.map((value) => typeof value === "string" && strings.exactly(value)));
    return body && this.lark.terminal(body);
  }

  object(shape: Shape, { marks, keys, member }: Notation = this.json, ordered = false): string | undefined {
    const { named, others, spellings } = keysOf(this.schema, shape);
    const members = named.map(({ name, value }) => member(keys.exactly(name), value));
    const required = members.filter((_, i) => named[i].required);
    if (!required.every((each) => each !== undefined)) return undefined;

    const spelling = either(spellings.map((each) => keys.fitting(each)));
    const patterned = either(others.map(({ pattern }) => pattern !== undefined && keys.search(pattern)));
    const taken = either(named.map(({ name }) => keys.exactly(name)));
    const other = either(
      others.map(({ pattern, value }) => {
        const kind =
          pattern === undefined ? patterned && `~(${patterned})` : (keys.search(pattern) ?? NOTHING);
        const key = [`(${spelling})`, kind, taken && `~(${taken})`].filter(Boolean).join(" & ");
        return spelling && member(key, value);
      }),
    );
    const [least, most] = boundsOf(shape, "Properties");
    return membersRule(this.lark, {
      marks,
      inOrder: ordered ? required : [],
      required: ordered ? [] : required,
      optional: members.filter((each, i): each is string => each !== undefined && !named[i].required),
      other: other && this.lark.rule(other),
      least,
      most,
    });
  }

  private fitting(subschemas: readonly Subschema[]): string | undefined {
    return this.anyOf(shapesOf(this.schema, subschemas));
  }

  private ruleOf(shape: Shape, ordered: boolean): string | undefined {
    const key = [ordered, ...shape.map((node) => this.ids.getOrInsert(node, this.ids.size))].join();
    if (this.rules.has(key)) return this.rules.get(key);
    const name = this.lark.reserve();
    this.rules.set(key, name);
    const text = this.stringsOf(shape, this.strings);
    const body = either([text && this.quoted(text), this.otherThanStrings(shape, ordered)]);
    this.lark.define(name, body ?? this.lark.terminal(NOTHING));
    this.rules.set(key, body && name);
    return body && name;
  }

  private array(shape: Shape): string | undefined {
    const { open, comma, close } = ARRAY;
    const itemAt = (i: number): Subschema[] =>
      shape.flatMap(
        ({ prefixItems = [], items }) => prefixItems[i] ?? (items as Subschema | undefined) ?? [],
      );
    const listed = Math.max(1, ...shape.map(({ prefixItems = [] }) => prefixItems.length));
    const items = Array.from({ length: listed + 1 }, (_, i) => this.fitting(itemAt(i)));
    const [least, bound] = boundsOf(shape, "Items");
    const most = Math.min(bound, items.includes(undefined) ? items.indexOf(undefined) : bound);
    if (least > most) return undefined;

    const isSet = shape.some(({ uniqueItems }) => uniqueItems);
    if (isSet && !shape.some(({ prefixItems }) => prefixItems)) {
      const lists = shapesOf(this.schema, itemAt(0)).map((each) =>
        constantsOf(this.schema, withFewListed(each, LARGEST_SET)),
      );
      const optional = [
        ...new Set(lists.flatMap((list) => list?.map((value) => this.constant(value, false)) ?? [])),
      ];
      if (!lists.includes(undefined) && optional.length <= LARGEST_SET)
        return membersRule(this.lark, { marks: ARRAY, inOrder: [], required: [], optional, least, most });
    }
    const further = most > MOST_COUNTED_ITEMS ? Number.POSITIVE_INFINITY : most - listed;
    let rest =
      most > listed ? repeated(`(${comma} ${items[listed]})`, Math.max(0, least - listed), further) : "";
    for (let i = Math.min(listed, most) - 1; i >= 0; i--)
      rest = `${this.lark.rule(`${i > 0 ? comma : ""} ${items[i]} ${rest}`)}${i < least ? "" : "?"}`;
    return `${open} ${rest} ${close}${isSet ? ` | ${open} ${SET_PROBE}` : ""}`;
  }

  /** A whole number may end in `.0` where `fractions` are allowed too, lest 1.0 turn into 1.5. */
  private constant(value: unknown, fractions: boolean): string {
    const list = ({ open, comma, close }: Members["marks"], parts: string[]): string =>
      `${open} ${parts.join(` ${comma} `)} ${close}`;
    if (Array.isArray(value))
      return list(
        ARRAY,
        value.map((item) => this.constant(item, true)),
      );
    if (isObject(value))
      return list(
        OBJECT,
        Object.entries(value).map(
          ([key, item]) => `${this.constant(key, true)} ${COLON} ${this.constant(item, true)}`,
        ),
      );
    const text = literal(JSON.stringify(value));
    return fractions && Number.isInteger(value) ? this.lark.terminal(`${text} ".0"?`) : text;
  }

  private quoted(text: string): string {
    return this.lark.terminal(`${QUOTE} (${text}) ${QUOTE}`);
  }
}
