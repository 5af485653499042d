import { onEachBackend } from "../support/backends.ts";
import { conformance } from "../support/conformance.ts";

onEachBackend((options) => conformance(options));
