// A value must often fit several schemas at once: through `$ref` and `allOf`, or as a property that two of them
// name. Nothing is merged. Such a set of schemas is a shape, and `anyOf` makes several shapes of one.

import { type Node, type Schema, type Subschema, TYPES } from "./schema.ts";

export type Shape = readonly Node[];

/** Alternatives multiply. Those that would take a value past this many shapes are left to validation. */
const MOST_SHAPES = 256;
const STRUCTURE =
  /^(\$|allOf$|anyOf$|oneOf$|definitions$|title$|description$|default$|examples$|discriminator$)/;
const HINTS: Readonly<Record<string, string[]>> = {
  object: ["properties"],
  array: ["items", "prefixItems"],
  string: ["pattern"],
};

/** The ways in which a value can fit all of `subschemas`. `oneOf` counts as `anyOf`. */
export function shapesOf(schema: Schema, subschemas: readonly Subschema[]): Shape[] {
  const known = new Map<Node, Shape[]>();

  function expand(node: Subschema): Shape[] {
    if (typeof node === "boolean") return node ? [[]] : [];
    if (known.has(node)) return known.get(node) as Shape[];
    // A reference that comes back to itself with no value between describes nothing.
    known.set(node, []);
    const never = node.not !== undefined && expand(node.not).some((shape) => shape.length === 0);
    const shapes = never
      ? []
      : product([
          [Object.keys(node).every((key) => STRUCTURE.test(key)) ? [] : [node]],
          ...[schema.target(node), ...(node.allOf ?? [])].map(expand),
          ...[node.anyOf, node.oneOf].flatMap((choices) => (choices ? [choices.flatMap(expand)] : [])),
        ]);
    known.set(node, shapes);
    return shapes;
  }
  return product(subschemas.map(expand)).filter((shape) => typesOf(shape).length > 0);
}

function product(factors: readonly Shape[][]): Shape[] {
  return factors.reduce<Shape[]>(
    (shapes, factor) =>
      shapes.length > 1 && factor.length > 1 && shapes.length * factor.length > MOST_SHAPES
        ? shapes
        : shapes.flatMap((shape) =>
            [...new Set(factor)].map((more) => (shape.length ? [...new Set([...shape, ...more])] : more)),
          ),
    [[]],
  );
}

/** Never both `number` and `integer`. */
export function typesOf(shape: Shape): (typeof TYPES)[number][] {
  const stated = shape.flatMap(({ type }) => (type === undefined ? [] : [[type].flat()]));
  const types = TYPES.filter((type) =>
    stated.every((list) => list.includes(type) || (type === "integer" && list.includes("number"))),
  );
  return types.includes("number") ? types.filter((type) => type !== "integer") : types;
}

/** `properties` alone admits any number or string too, which nobody means of a whole answer or an argument. */
export function withImpliedType(shape: Shape): Shape {
  const type = TYPES.filter((name) => HINTS[name]?.some((key) => shape.some((node) => key in node)));
  return type.length === 0 || shape.some((node) => node.type) ? shape : [...shape, { type }];
}

/** The shape's values, if it lists them. */
export function constantsOf(schema: Schema, shape: Shape): unknown[] | undefined {
  const lister = shape.find((node) => "const" in node || node.enum);
  const listed = lister && ("const" in lister ? [lister.const] : lister.enum);
  return listed?.filter((value) => shape.every((node) => !schema.faultOf(value, node)));
}

/** A shape of integers with a list of them, if its bounds hold about `most` at most. */
export function withFewListed(shape: Shape, most: number): Shape {
  const low = Math.floor(
    Math.max(...(shape.flatMap((node) => node.minimum ?? node.exclusiveMinimum ?? []) as number[])),
  );
  const high = Math.min(
    ...(shape.flatMap((node) => node.maximum ?? node.exclusiveMaximum ?? []) as number[]),
  );
  if (typesOf(shape).join() !== "integer" || high - low > most) return shape;
  return [...shape, { enum: Array.from({ length: high - low + 1 }, (_, i) => low + i) }];
}

/** The tightest of the shape's bounds on a count. */
export function boundsOf(shape: Shape, of: "Items" | "Properties"): [least: number, most: number] {
  return [
    Math.max(0, ...shape.flatMap((node) => node[`min${of}`] ?? [])),
    Math.min(...shape.flatMap((node) => node[`max${of}`] ?? [])),
  ];
}
