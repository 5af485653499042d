// Checks the schema of a reply, and rewrites the parts that xgrammar would turn into a grammar of invalid JSON.

import { resolveReference } from "../output/tool-schema.ts";
import { badRequest, isObject, LIMITS } from "../request.ts";
import type { JsonObject } from "../types.ts";
import { rangePlaceholder } from "./ranges.ts";

/** A grammar cannot hold a reply to these. */
const UNSUPPORTED = [
  "not",
  "if",
  "contains",
  "multipleOf",
  "uniqueItems",
  "dependencies",
  "dependentRequired",
  "dependentSchemas",
];
const ONE_SCHEMA = [
  "items",
  "additionalProperties",
  "unevaluatedProperties",
  "unevaluatedItems",
  "propertyNames",
];
const SCHEMA_LISTS = ["anyOf", "oneOf", "allOf", "prefixItems"];
const SCHEMA_MAPS = ["$defs", "definitions", "properties", "patternProperties"];
const BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
const COUNTS = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];
const LARGEST_COUNT = 2 ** 30;
/** With a bound on how many are given, the grammar grows as the cube of an object's properties. */
const MOST_COUNTED_PROPERTIES = 16;

/** An escape, a class, a count, or any other one character. */
const PATTERN_PART = /\\(?:u\{\w+\}|[pP]\{[^}]*\}|u\w{4}|x\w\w|.)|\[(?:\\.|[^\]\\])*\]|\{[\d,]+\}|./gsu;
const BEYOND_ASCII = /[^\0-~]|\\(?:[pP]\{|u(?!00[0-7])|x[^0-7])/;
const ASCII = Array.from({ length: 128 }, (_, code) => String.fromCharCode(code));

/** The schema as xgrammar is to be given it. */
export function constrainable(root: JsonObject): string {
  const { length } = JSON.stringify(root);
  if (length > LIMITS.schemaLength) {
    throw unusable(`It has ${length} characters, over the limit of ${LIMITS.schemaLength}.`);
  }

  function rewrite(schema: unknown): unknown {
    if (!isObject(schema)) return schema;
    check(schema, root);
    const result = { ...schema };
    for (const key of ONE_SCHEMA) result[key] = rewrite(schema[key]);
    for (const key of SCHEMA_LISTS) if (Array.isArray(schema[key])) result[key] = schema[key].map(rewrite);
    const required = Array.isArray(schema.required) ? schema.required.map(String) : [];
    if (required.length > 0) {
      const properties = isObject(schema.properties) ? schema.properties : {};
      const missing = required.filter((name) => !Object.hasOwn(properties, name));
      const other = isObject(schema.additionalProperties) ? schema.additionalProperties : {};
      result.properties = { ...properties, ...Object.fromEntries(missing.map((name) => [name, other])) };
      result.required = required.map(inGrammar);
    }
    for (const key of SCHEMA_MAPS) {
      const map = result[key];
      if (!isObject(map)) continue;
      const rename = key === "properties" ? inGrammar : key === "patternProperties" ? jsonPattern : String;
      const possible = Object.entries(map).filter(
        ([name, item]) => item !== false || required.includes(name),
      );
      result[key] = Object.fromEntries(possible.map(([name, item]) => [rename(name), rewrite(item)]));
    }
    for (const key of ["maxLength", "maxItems", "maxProperties"]) {
      if (Number(schema[key]) > LARGEST_COUNT) result[key] = undefined;
    }
    if (typeof schema.pattern === "string") result.pattern = jsonPattern(schema.pattern);
    if (["pattern", "format", "minLength", "maxLength"].some((key) => key in schema))
      result.type ??= "string";
    return BOUNDS.some((key) => key in schema) && !("enum" in schema || "const" in schema)
      ? ranged(result)
      : result;
  }
  const rewritten = JSON.stringify(rewrite(root));
  if (rewritten.length > 2 * LIMITS.schemaLength) throw unusable("Its patterns are too long.");
  return rewritten;
}

export function unusable(reason: string): Error {
  return badRequest(`The schema cannot be used for the reply. ${reason} Simplify it.`);
}

function ranged(schema: JsonObject): JsonObject {
  const types = [schema.type ?? "number"].flat();
  const numeric = (["number", "integer"] as const).find((type) => types.includes(type));
  if (!numeric || "$ref" in schema) return schema;
  const others = types.filter((type) => type !== "number" && type !== "integer");
  return { anyOf: [rangePlaceholder(schema, numeric), ...others.map((type) => ({ ...schema, type }))] };
}

function check(schema: JsonObject, root: JsonObject): void {
  const keyword = UNSUPPORTED.find((key) => schema[key] !== undefined && schema[key] !== false);
  if (keyword) throw unusable(`"${keyword}" cannot be enforced.`);
  if (Array.isArray(schema.allOf) && schema.allOf.length > 1) {
    throw unusable('"allOf" cannot be enforced with more than one member.');
  }
  if (Array.isArray(schema.required) && schema.required.some((name) => typeof name !== "string")) {
    throw unusable('"required" lists something that is not a name.');
  }
  const worded = [...BOUNDS, ...COUNTS].find((key) =>
    ["string", "object"].includes(typeof (schema[key] ?? 0)),
  );
  if (worded) throw unusable(`"${worded}" is ${JSON.stringify(schema[worded])}, where a number is needed.`);
  const counted = "minProperties" in schema || "maxProperties" in schema;
  if (counted && Object.keys(schema.properties ?? {}).length > MOST_COUNTED_PROPERTIES) {
    throw unusable(`A number of properties can be enforced among ${MOST_COUNTED_PROPERTIES} at most.`);
  }
  const least = ["minLength", "minItems", "minProperties"].find((key) => Number(schema[key]) > LARGEST_COUNT);
  if (least) throw unusable(`No reply is as long as its "${least}".`);
  if ("$ref" in schema && resolveReference(schema.$ref, root) === undefined) {
    throw unusable(`The reference ${JSON.stringify(schema.$ref)} is not to a part of the schema itself.`);
  }
}

/** xgrammar pastes a property's name into a string of its grammar, so it needs escaping for both that and JSON. */
function inGrammar(name: string): string {
  return JSON.stringify(JSON.stringify(name).slice(1, -1)).slice(1, -1);
}

/** xgrammar matches a pattern against a string's JSON text, in which some characters must be escaped. */
function jsonPattern(pattern: string): string {
  if (pattern.length > LIMITS.patternLength) {
    throw unusable(`A pattern has ${pattern.length} characters, over the limit of ${LIMITS.patternLength}.`);
  }
  regexOf(pattern);
  return pattern.replace(PATTERN_PART, (part) => {
    if (/^([\^$|()*+?]|\{.+|\\[bBk1-9])$/.test(part)) return part;
    if (/^(\[|\\[pP])/.test(part) && BEYOND_ASCII.test(part)) {
      throw unusable(`The class ${part} in a pattern goes beyond ASCII, which cannot be enforced.`);
    }
    const one = regexOf(part);
    const members = ASCII.filter((letter) => one.test(letter));
    const bare = members.filter((letter) => JSON.stringify(letter).length === 3);
    const wide = part === "." || /^(\[|\\[DSW])/.test(part) ? one.test("é") : false;
    if (bare.length === members.length && !wide) return part;
    // Only a negated class takes in the characters beyond ASCII.
    const listed = wide ? ASCII.filter((letter) => !bare.includes(letter)) : bare;
    const codes = listed.map((letter) => `\\x${Buffer.from(letter).toString("hex")}`).join("");
    const escapes = members
      .map((letter) => JSON.stringify(letter).slice(1, -1))
      .filter((json) => json.length === 2);
    const choices = escapes.map((json) => json.replaceAll("\\", "\\\\"));
    return `(${(codes === "" ? choices : [`[${wide ? "^" : ""}${codes}]`, ...choices]).join("|")})`;
  });
}

function regexOf(part: string): RegExp {
  try {
    return new RegExp(part, /\\[pPu]\{/.test(part) ? "u" : "");
  } catch {
    throw unusable(`${JSON.stringify(part)} is not a regular expression.`);
  }
}
