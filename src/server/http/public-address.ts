import { BlockList, isIP } from "node:net";

function subnets(family: "ipv4" | "ipv6", ranges: string): BlockList {
  const list = new BlockList();
  for (const [base, bits] of ranges.split(/\s+/).map((range) => range.split("/")))
    list.addSubnet(base, Number(bits), family);
  return list;
}

/** IANA's special-purpose ranges, multicast, and the one public address at which Azure serves its guests. */
const SPECIAL_V4 = subnets(
  "ipv4",
  `0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24
   192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3`,
);
/** Loopback, local, mapped and NAT64 addresses all lie outside this. */
const GLOBAL_V6 = subnets("ipv6", "2000::/3");
/** Teredo and 6to4, which wrap IPv4 addresses, and the ranges for documentation. */
const SPECIAL_V6 = subnets("ipv6", "2001::/23 2001:db8::/32 2002::/16 3fff::/20");

export function isPublic(address: string): boolean {
  if (isIP(address) === 4) return !SPECIAL_V4.check(address, "ipv4");
  return isIP(address) === 6 && GLOBAL_V6.check(address, "ipv6") && !SPECIAL_V6.check(address, "ipv6");
}
