// Thinking, in the opaque field that a client hands back with the turn. It is encoded, not encrypted or signed.

const VERSION = "mlxfast1.";

export function seal(thinking: string): string {
  return VERSION + Buffer.from(thinking).toString("base64");
}

/** Empty for what another provider sealed. */
export function unseal(sealed: string | undefined): string {
  return sealed?.startsWith(VERSION) ? Buffer.from(sealed.slice(VERSION.length), "base64").toString() : "";
}
