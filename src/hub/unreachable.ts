// Says why no server answered, where a setting of this machine is the likely cause.

import type { Environment, Variable } from "../util/environment.ts";

const UNTRUSTED = /SELF_SIGNED|UNABLE_TO_(GET_ISSUER|VERIFY_LEAF)|CERT_UNTRUSTED/;

interface Diagnosis {
  /** Follows the name of the host. */
  readonly fault: string;
  readonly remedy: string;
  /** Whether another attempt could succeed. */
  readonly transient: boolean;
}

/** The variable that names a proxy for `url`. Its value may hold a password, so no message shows it. */
function proxyVariable(url: URL, env: Environment): Variable | undefined {
  const own: Variable[] =
    url.protocol === "https:" ? ["https_proxy", "HTTPS_PROXY"] : ["http_proxy", "HTTP_PROXY"];
  return own.concat("all_proxy", "ALL_PROXY").find((name) => env[name]);
}

/** `code` is that of the error from `fetch`, which takes its proxy and its certificates from `env`. */
export function diagnose(url: URL, code: string, env: Environment): Diagnosis {
  if (UNTRUSTED.test(code)) {
    return {
      fault: "has a certificate from an authority that is not trusted here",
      remedy: "If your network has its own authority, set NODE_EXTRA_CA_CERTS to its PEM file.",
      transient: false,
    };
  }
  if (code.includes("CERT")) {
    return {
      fault: "has a certificate that is not valid",
      remedy: "Check the address, and this machine's clock.",
      transient: false,
    };
  }
  const proxy = proxyVariable(url, env);
  if (proxy === undefined) {
    return {
      fault: "cannot be reached, so this machine may be offline",
      remedy: "Check the network and run this again.",
      transient: true,
    };
  }
  if (/^socks/i.test(env[proxy] ?? "")) {
    return {
      fault: `cannot be reached, and mlxfast cannot use the SOCKS proxy in ${proxy}`,
      remedy: "Set HTTPS_PROXY to an HTTP proxy, or download with `hf download`, whose files are then used.",
      transient: false,
    };
  }
  return {
    fault: `cannot be reached through the proxy in ${proxy}`,
    remedy: "Check that proxy and its password, or name the host in NO_PROXY.",
    transient: true,
  };
}
