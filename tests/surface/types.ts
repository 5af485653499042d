// The fields of exported types, as the compiler sees them.

import { resolve } from "node:path";
import { API, SymbolFlags } from "typescript/async";

export const ROOT = resolve(import.meta.dir, "../..");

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

  const membersOf = async (type) => (type.isUnionType() ? type.getTypes() : [type]);

  async function choicesOf(type) {
    const values = (await membersOf(type)).filter((t) => t.isStringLiteralType() || t.isNumberLiteralType());
    return values.map(({ value }) => value).sort();
  }

  /** Such as `(line: string) => void`. Empty unless it is a function. */
  async function signatureOf(type) {
    const text = (await checker.typeToString(type)).replaceAll(" | undefined", "");
    return /^\(.*\) => /.test(text) ? text.replace(/^\((\(.*)\)$/, "$1") : "";
  }

  /** Paths such as `usage.prompt`, `stop?` and `role=system/user`. They do not lead into the types in `named`. */
  async function fieldsOf(type, named = [], prefix = "") {
    const fields = [];
    for (const member of await membersOf(type)) {
      if (!(member.isObjectType() || member.isIntersectionType())) continue;
      if (prefix && named.includes(member)) continue;
      if (OPAQUE.includes((await member.getSymbol())?.name)) continue;
      if (await checker.isArrayType(member)) {
        const [item] = await checker.getTypeArguments(member);
        if (!named.includes(item)) fields.push(...(await fieldsOf(item, named, prefix)));
        continue;
      }
      for (const property of await checker.getPropertiesOfType(member)) {
        const name = property.name.replace(/^__@(\w+)@\d+$/, "[Symbol.$1]");
        const inner = await checker.getTypeOfSymbol(property);
        const [nested, choices] = [await fieldsOf(inner, named, `${prefix}${name}.`), await choicesOf(inner)];
        const mark = property.flags & SymbolFlags.Optional ? "?" : "";
        const detail =
          choices.length > 0
            ? `=${choices.join("/")}`
            : await signatureOf(await checker.getNonNullableType(inner));
        fields.push(prefix + name + mark + detail, ...nested);
      }
    }
    return [...new Set(fields)];
  }

  return { exportsOf, membersOf, choicesOf, signatureOf, fieldsOf, [Symbol.asyncDispose]: () => api.close() };
}
