// One way to write down a type, whether it comes from the compiler, a schema, a command or values that were seen.
//
// A type is a list of alternatives. Each is a word (`string`, `"stop"`, `absent`), `{ items: type }` or
// `{ fields: { name: type } }`. A shape flattens types to a map from each path to its words.

export const ABSENT = "absent";

export const isLiteral = (word) => /^["\d-]/.test(word);

/** Objects that have one of `tags` are kept apart by its value, as in `content[](text).text`. */
export function shapeOf(types, tags = ["type"]) {
  const shape = new Map();

  function add(path, type) {
    const wordOf = (one) => (one.items ? "array" : one.fields ? "object" : one);
    shape.set(path, [...new Set(type.map(wordOf))].sort());
    const items = type.flatMap((one) => one.items ?? []);
    if (items.length > 0) add(`${path}[]`, items);
    const objects = type.flatMap((one) => one.fields ?? []);
    const variants = objects.flatMap((fields) => {
      const tag = tags.find((name) => fields[name]?.every(isLiteral));
      if (!tag) return { path, fields };
      const { [tag]: values, ...rest } = fields;
      return values.map((value) => ({ path: `${path}(${JSON.parse(value)})`, fields: rest }));
    });
    for (const [at, group] of Map.groupBy(variants, (variant) => variant.path)) {
      if (at !== path) shape.set(at, ["object"]);
      for (const name of new Set(group.flatMap(({ fields }) => Object.keys(fields)))) {
        const type = group.flatMap(({ fields }) => fields[name] ?? ABSENT);
        add(at + (/^[-#]/.test(name) ? " " : ".") + name, type);
      }
    }
  }

  for (const [root, type] of Object.entries(types)) add(root, type);
  return shape;
}

/** The values under the keys in `named` are kept. Nothing is said of what lies inside those in `opaque`. */
export function typeOfValue(value, keys = {}, key = "") {
  const { named = [], opaque = [] } = keys;
  if (value === null) return "null";
  if (typeof value !== "object") return named.includes(key) ? JSON.stringify(value) : typeof value;
  if (opaque.includes(key)) return Array.isArray(value) ? "array" : "object";
  if (Array.isArray(value)) return { items: value.map((item) => typeOfValue(item, keys, key)) };
  const fields = Object.entries(value).map(([name, inner]) => [name, [typeOfValue(inner, keys, name)]]);
  return { fields: Object.fromEntries(fields) };
}

/** What a zod schema takes. A field that is there only to be refused is left out. */
export function typeOfSchema(schema) {
  const { def } = schema._zod;
  switch (def.type) {
    case "optional":
    case "prefault":
      return [ABSENT, ...typeOfSchema(def.innerType)];
    case "nullable":
      return ["null", ...typeOfSchema(def.innerType)];
    case "pipe":
      return def.in._zod.def.type === "transform"
        ? [...shorthandsOf(def.in._zod.def.transform), ...typeOfSchema(def.out)]
        : typeOfSchema(def.in);
    case "union":
      return def.options.flatMap(typeOfSchema);
    case "array":
      return [{ items: typeOfSchema(def.element) }];
    case "object": {
      const served = Object.entries(def.shape).filter(
        ([, field]) => !field.safeParse(2).error?.message.includes("not supported"),
      );
      // This is how `orOther` holds the types that it does not know.
      if (def.shape.kind && def.shape.type?._zod.values?.has("other")) return ["any other type"];
      return [{ fields: Object.fromEntries(served.map(([name, field]) => [name, typeOfSchema(field)])) }];
    }
    case "record":
      return ["object"];
    case "enum":
    case "literal":
      return [...schema._zod.values].map((value) => JSON.stringify(value));
    case "number": {
      const bound = (value) => (Math.abs(value) < Number.MAX_SAFE_INTEGER ? value : "");
      const range = `${bound(schema.minValue ?? -Infinity)}..${bound(schema.maxValue ?? Infinity)}`;
      return [(schema.isInt ? "integer" : "number") + (range === ".." ? "" : ` ${range}`)];
    }
    case "tuple":
    case "string":
    case "boolean":
      return [def.type];
    default:
      throw new Error(`typeOfSchema does not know ${def.type}.`);
  }
}

function shorthandsOf(expand) {
  const { type } = expand({});
  return [...(Array.isArray(expand("")) ? ["string"] : []), ...(type ? [`${type} with no type`] : [])];
}
