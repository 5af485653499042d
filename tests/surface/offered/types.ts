// Exported types, as the compiler sees them.

import { resolve } from "node:path";
import { API, SymbolFlags } from "typescript/async";
import { ROOT } from "../../../tools/native/target.ts";
import { ABSENT } from "../shape.ts";

const OPAQUE = ["AbortSignal", "Uint8Array"];

export async function openTypes() {
  const api = new API({ cwd: ROOT });
  const config = resolve(ROOT, "tsconfig.json");
  const [{ program, checker }] = (await api.createSnapshot({ openProjects: [config] })).getProjects();

  /** By name. A class stands for its instances. */
  async function exportsOf(file) {
    const module = await checker.getSymbolAtLocation(await program.getSourceFile(resolve(ROOT, file)));
    const types = new Map();
    for (const exported of await checker.getExportsOfModule(module)) {
      const symbol = exported.flags & SymbolFlags.Alias ? await checker.getAliasedSymbol(exported) : exported;
      const isType = symbol.flags & SymbolFlags.Type;
      types.set(
        exported.name,
        await (isType ? checker.getDeclaredTypeOfSymbol(symbol) : checker.getTypeOfSymbol(symbol)),
      );
    }
    return types;
  }

  /** As shape.ts wants it. Inside it, a type in `names` is given by its name. */
  async function typeOf(type, names = new Map(), inside = false) {
    if (inside && names.has(type)) return [names.get(type)];
    const inner = (other) => typeOf(other, names, true);
    if (type.isUnionType()) return (await Promise.all((await type.getTypes()).map(inner))).flat();
    const text = await checker.typeToString(type);
    if (!(type.isObjectType() || type.isIntersectionType()))
      return [{ undefined: ABSENT, true: "boolean", false: "boolean" }[text] ?? text];
    if (/^\(.*\) => /.test(text)) return [text.replaceAll(" | undefined", "").replace(/\w+(\??): /g, "$1")];
    const name = (await type.getSymbol())?.name;
    if (OPAQUE.includes(name)) return [name];
    if (await checker.isArrayType(type))
      return [{ items: await inner((await checker.getTypeArguments(type))[0]) }];
    const fields = (await checker.getPropertiesOfType(type)).map(async (property) => [
      property.name.replace(/^__@(\w+)@\d+$/, "@@$1"),
      await inner(await checker.getTypeOfSymbol(property)),
    ]);
    return [{ fields: Object.fromEntries(await Promise.all(fields)) }];
  }

  return { exportsOf, typeOf, [Symbol.asyncDispose]: () => api.close() };
}
