// A preload that makes Bun take this machine for a Mac with Apple silicon.

Object.defineProperties(process, { platform: { value: "darwin" }, arch: { value: "arm64" } });
