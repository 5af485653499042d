// What a grammar lets the model write for each `format`. The validator has its own, wider, definitions.

import { z } from "zod";

const inner = ({ source }: RegExp): string => `(?:${source.replace(/^\^|\$$/g, "")})`;

const DATE = inner(z.regexes.date);
const HOUR_MINUTE = String.raw`(?:[01]\d|2[0-3]):[0-5]\d`;
const TIME = String.raw`${HOUR_MINUTE}:[0-5]\d(?:\.\d+)?(?:[Zz]|[+-]${HOUR_MINUTE})`;
const LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
const IPV6 = inner(z.regexes.ipv6);

/** RFC 3339, appendix A. */
const CLOCK = String.raw`T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)`;
const CALENDAR = String.raw`(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)`;

/** RFC 3986. */
const uriText = (more: string): string => `(?:[a-zA-Z0-9._~!$&'()*+,;=${more}-]|%[0-9a-fA-F]{2})`;
const AUTHORITY = String.raw`//(?:${uriText(":")}*@)?(?:\[${IPV6}\]|${uriText("")}*)(?::\d*)?`;
const PATH = `(?:/${uriText(":@")}*)*`;
const QUERY = String.raw`(?:\?${uriText(":@/?")}*)?(?:#${uriText(":@/?")}*)?`;
const URI = `[a-zA-Z][a-zA-Z0-9+.-]*:(?:${AUTHORITY}${PATH}|/?${uriText(":@")}+${PATH})${QUERY}`;
const RELATIVE = `(?:${AUTHORITY}${PATH}|/(?:${uriText(":@")}+${PATH})?|${uriText("@")}+${PATH})?${QUERY}`;

const WHOLE = {
  date: DATE,
  time: TIME,
  "date-time": `${DATE}[Tt]${TIME}`,
  duration: String.raw`P(?:${CALENDAR}(?:${CLOCK})?|${CLOCK}|\d+W)`,
  email: String.raw`(?=[^@]{1,64}@)${ATOM}(?:\.${ATOM})*@${LABEL}(?:\.${LABEL})+`,
  hostname: String.raw`${LABEL}(?:\.${LABEL})*`,
  ipv4: inner(z.regexes.ipv4),
  ipv6: IPV6,
  uuid: inner(z.regexes.guid),
  uri: URI,
  "uri-reference": `${URI}|${RELATIVE}`,
  "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
};

export const FORMATS: ReadonlyMap<string, string> = new Map(
  Object.entries(WHOLE).map(([name, pattern]) => [name, `^(?:${pattern})$`]),
);
