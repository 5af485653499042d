// What a tool's JSON schema says about the types and the order of its arguments.

import { isRawNumber } from "../exact-json.ts";
import { isObject } from "../request.ts";
import type { JsonObject } from "../types.ts";

export interface ParameterType {
  /** JSON schema's names. Empty if the schema does not say. */
  readonly types: readonly string[];
  /** Those of an array's items. */
  readonly itemTypes: readonly string[];
  readonly required: boolean;
}

export type ParameterTypes = ReadonlyMap<string, ParameterType>;

/** The most subschemas that are read for one value, so that references cannot multiply the work. */
const MOST_BRANCHES = 256;

export function parameterTypes(root: JsonObject = {}): ParameterTypes {
  const branches = branchesOf([root], root);
  const required = new Set(branches.flatMap((branch) => listOf(branch.required)));
  return new Map(
    [...propertiesOf(branches)].map(([name, schemas]) => {
      const own = branchesOf(schemas, root);
      const items = branchesOf(
        own.map((branch) => branch.items),
        root,
      );
      const [types, itemTypes] = [own, items].map((each) => [...new Set(each.flatMap(typesOf))]);
      return [name, { types, itemTypes, required: required.has(name) }];
    }),
  );
}

/** `values` with the keys of every object in the schema's order, and any others sorted after them. */
export function inSchemaOrder(values: JsonObject, root: JsonObject = {}): JsonObject {
  function order(value: unknown, schemas: readonly unknown[]): unknown {
    if (typeof value !== "object" || value === null || isRawNumber(value)) return value;
    const branches = branchesOf(schemas, root);
    if (Array.isArray(value)) {
      const items = branches.map((branch) => branch.items);
      return value.map((item) => order(item, items));
    }
    const properties = propertiesOf(branches);
    const given = new Map(Object.entries(value).filter(([, item]) => item !== undefined));
    const keys = [...new Set([...properties.keys(), ...[...given.keys()].sort()])].filter((key) =>
      given.has(key),
    );
    return Object.fromEntries(keys.map((key) => [key, order(given.get(key), properties.get(key) ?? [])]));
  }
  return order(values, [root]) as JsonObject;
}

/** What a `$ref` within the document points to. */
export function resolveReference(reference: unknown, root: JsonObject): unknown {
  if (typeof reference !== "string" || !/^#(\/|$)/.test(reference)) return undefined;
  let target: unknown = root;
  for (const step of reference.split("/").slice(1)) {
    const key = step.replaceAll("~1", "/").replaceAll("~0", "~");
    if (typeof target !== "object" || target === null || !Object.hasOwn(target, key)) return undefined;
    target = (target as JsonObject)[key];
  }
  return target;
}

/** `schemas`, and all that they reach through references and alternatives. */
function branchesOf(schemas: readonly unknown[], root: JsonObject): JsonObject[] {
  const found = new Set(schemas.filter(isObject));
  for (const { $ref, anyOf, oneOf, allOf } of found) {
    for (const branch of [resolveReference($ref, root), ...[anyOf, oneOf, allOf].flatMap(listOf)]) {
      if (found.size >= MOST_BRANCHES) return [...found];
      if (isObject(branch)) found.add(branch);
    }
  }
  return [...found];
}

function propertiesOf(branches: readonly JsonObject[]): Map<string, unknown[]> {
  const found = new Map<string, unknown[]>();
  for (const { properties } of branches) {
    for (const [name, schema] of Object.entries(isObject(properties) ? properties : {})) {
      found.set(name, [...(found.get(name) ?? []), schema]);
    }
  }
  return found;
}

function typesOf(schema: JsonObject): string[] {
  const declared = [schema.type].flat().filter((type) => typeof type === "string");
  const values = "const" in schema ? [schema.const] : listOf(schema.enum);
  const implied = [
    ...values.map(typeOf),
    ...(schema.properties ? ["object"] : []),
    ...(schema.items ? ["array"] : []),
  ];
  const types = declared.length > 0 ? declared.map((type) => type.toLowerCase()) : implied;
  return schema.nullable === true ? [...types, "null"] : types;
}

export function typeOf(value: unknown): string {
  if (value === null) return "null";
  return Array.isArray(value) ? "array" : typeof value;
}

function listOf(value: unknown): unknown[] {
  return Array.isArray(value) ? value : [];
}
