// A caller's JSON schema, checked and with its references resolved. Drafts 4 to 2020-12 and OpenAPI's `nullable`
// are read as one dialect, in which every keyword counts, whatever stands beside it.

import {
  dereference,
  ignoredKeyword,
  type Schema as Node,
  schemaArrayKeyword,
  schemaKeyword,
  schemaMapKeyword,
  validate,
} from "@cfworker/json-schema";
import { z } from "zod";
import { messageOf } from "../../util/errors.ts";
import { isObject } from "../request.ts";
import { unicodePattern } from "./dialects.ts";
import { unusable } from "./unusable.ts";

export type { Node };
export type Subschema = Node | boolean;

export const TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"] as const;

const each = <T extends z.ZodType>(names: string, type: T) =>
  Object.fromEntries(names.split(" ").map((name) => [name, type.optional()]));
const One = z.custom((value) => typeof value === "boolean" || isObject(value), "Expected a schema");
const Type = z.string().toLowerCase().pipe(z.enum(TYPES));

const Keywords = z.object({
  ...each("type", z.union([Type, z.array(Type)], `Expected one or more of ${TYPES.join(", ")}`)),
  ...each("$ref pattern format", z.string()),
  ...each("required", z.array(z.string())),
  ...each("enum", z.array(z.unknown())),
  ...each("minimum maximum", z.number()),
  ...each("exclusiveMinimum exclusiveMaximum", z.union([z.number(), z.boolean()], "Expected a number")),
  ...each("multipleOf", z.number().positive()),
  ...each(
    "minLength maxLength minItems maxItems minProperties maxProperties",
    z.number().min(0).multipleOf(1),
  ),
  ...each("additionalProperties additionalItems propertyNames contains not if then else", One),
  ...each("items", z.union([One, z.array(One)], "Expected a schema")),
  ...each("allOf anyOf oneOf prefixItems", z.array(One)),
  ...each("properties patternProperties", z.record(z.string(), One)),
});

export class Schema {
  readonly root: Node;
  private readonly lookup: Record<string, Subschema>;

  constructor(json: string) {
    this.root = JSON.parse(json);
    if (!/"\$(ref|dynamicRef|recursiveRef)":"[^#]/.test(json)) dropIds(this.root);
    try {
      this.lookup = dereference(this.root);
    } catch (error) {
      throw unusable(`Its ids and references do not resolve: ${messageOf(error).replace(/\.$/, "")}.`);
    }
    const nodes = new Set<Node>([this.root]);
    for (const node of nodes) {
      normalize(node);
      for (const child of [...childrenOf(node), this.target(node)]) if (isObject(child)) nodes.add(child);
    }
    // The copy lacks the table's note of each `$schema`, by which the validator would ignore some keywords.
    this.lookup = Object.assign(Object.create(null), Object.fromEntries(Object.entries(this.lookup)));
  }

  /** What the node's `$ref` points to. */
  target({ $ref, __absolute_ref__: uri }: Node): Subschema {
    if ($ref === undefined) return true;
    const target = this.lookup[uri ?? $ref];
    if (target !== undefined) return target;
    throw unusable(`The reference ${JSON.stringify($ref)} is not to a part of the schema itself.`);
  }

  /** Why `value` does not fit, if it does not. */
  faultOf(value: unknown, node: Subschema = this.root): string | undefined {
    const { valid, errors } = validate(value, node, undefined, this.lookup);
    if (valid) return undefined;
    // The validator's own words quote the value, which must stay out of logs.
    const { keywordLocation } = errors.at(-1) ?? {};
    return `the keyword at ${keywordLocation}`;
  }
}

function normalize(node: Node): void {
  // SDKs write null for a keyword that is not set.
  for (const key of Object.keys(Keywords.shape)) if (node[key] === null) delete node[key];
  const { data, error } = Keywords.safeParse(node);
  if (error) throw unusable(`"${error.issues[0].path.join(".")}" is wrong: ${error.issues[0].message}.`);
  if (data.type) node.type = data.type as Node["type"];
  if (
    [node.const, ...(node.enum ?? [])].some(
      (value) => Number.isInteger(value) && !Number.isSafeInteger(value),
    )
  )
    throw unusable("A constant is beyond 2^53, where its digits are not kept. It can be a string.");
  for (const [flag, bound] of [
    ["exclusiveMinimum", "minimum"],
    ["exclusiveMaximum", "maximum"],
  ] as const) {
    if (typeof node[flag] === "boolean") node[flag] = node[flag] ? node[bound] : undefined;
  }
  if (Array.isArray(node.items)) {
    node.prefixItems = node.items;
    node.items = node.additionalItems;
  }
  delete node.additionalItems;
  if (node.pattern !== undefined) node.pattern = unicodePattern(node.pattern);
  node.patternProperties &&= Object.fromEntries(
    Object.entries(node.patternProperties).map(([pattern, value]) => [unicodePattern(pattern), value]),
  );
  if (node.nullable === true) {
    delete node.nullable;
    const rest = Object.defineProperties({}, Object.getOwnPropertyDescriptors(node));
    for (const key of Object.keys(node)) delete node[key];
    node.anyOf = [rest, { type: "null" }];
  }
}

/** Real schemas repeat their ids, or use them as labels. They matter only to a reference that is more than a pointer. */
function dropIds(node: Node): void {
  for (const key of node.$defs ? ["id"] : ["id", "$id"])
    if (!/^#\w/.test(String(node[key]))) delete node[key];
  for (const child of childrenOf(node, true)) if (isObject(child)) dropIds(child);
}

/** Definitions, and what lies under an unknown keyword, count only where they are referred to. */
function childrenOf(node: Node, evenUnused = false): unknown[] {
  return Object.entries(node).flatMap(([key, value]) => {
    if (!evenUnused && (key === "$defs" || key === "definitions")) return [];
    if (schemaMapKeyword[key] === true) return Object.values(value ?? {});
    const known = schemaKeyword[key] === true || schemaArrayKeyword[key] === true;
    return known || (evenUnused && !ignoredKeyword[key]) ? value : [];
  });
}
