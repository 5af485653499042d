// Which keys an object of some shape may have, and what the value under each must fit.

import type { Schema, Subschema } from "./schema.ts";
import { constantsOf, type Shape, shapesOf } from "./shapes.ts";

export interface NamedKey {
  readonly name: string;
  readonly required: boolean;
  readonly value: readonly Subschema[];
}

/** Keys that are not named. They match `pattern`, or if there is none, none of the others' patterns. */
export interface OtherKeys {
  readonly pattern?: string;
  readonly value: readonly Subschema[];
}

export interface Keys {
  readonly named: readonly NamedKey[];
  readonly others: readonly OtherKeys[];
  /** What the text of the other keys must fit. */
  readonly spellings: readonly Shape[];
}

export function keysOf(schema: Schema, shape: Shape): Keys {
  const nameRules = shape.flatMap(({ propertyNames }) => propertyNames ?? []);
  const nameShapes = shapesOf(schema, [{ type: "string" }, ...nameRules]);
  const required = new Set(shape.flatMap((node) => node.required ?? []));
  const names = new Set([
    ...shape.flatMap(({ properties = {} }) => Object.keys(properties)),
    ...nameShapes.flatMap((each) => (constantsOf(schema, each) ?? []) as string[]),
    ...required,
  ]);

  function valueUnder(name: string | undefined, matches: (pattern: string) => boolean): Subschema[] {
    const stated = shape.map(({ properties = {}, patternProperties = {}, additionalProperties }) => {
      const own = [
        ...(name !== undefined && Object.hasOwn(properties, name) ? [properties[name]] : []),
        ...Object.keys(patternProperties)
          .filter(matches)
          .map((pattern) => patternProperties[pattern]),
      ];
      return own.length > 0 ? own : (additionalProperties ?? []);
    });
    return stated.flat().length > 0
      ? stated.flat()
      : shape.flatMap((node) => node.unevaluatedProperties ?? []);
  }

  const spellings = nameShapes.filter((each) => !constantsOf(schema, each));
  const patterns = new Set(shape.flatMap(({ patternProperties = {} }) => Object.keys(patternProperties)));
  return {
    named: [...names].map((name) => ({
      name,
      required: required.has(name),
      value: nameRules.some((rule) => schema.faultOf(name, rule))
        ? [false]
        : valueUnder(name, (pattern) => new RegExp(pattern, "u").test(name)),
    })),
    others: (spellings.length === 0 ? [] : [...patterns, undefined]).map((pattern) => ({
      pattern,
      value: valueUnder(undefined, (each) => each === pattern),
    })),
    spellings,
  };
}
