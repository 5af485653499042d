// Preloaded into the compiled server. On SIGUSR2 every thread collects its garbage, and a line on stderr says
// what is left in the main one, in the engine's and on the device.

// An `import` of bun:ffi would fix its exports before `dlopen` is replaced.
const ffi = require("bun:ffi");
const { heapStats } = require("bun:jsc");

const channel = new BroadcastChannel("memory");
channel.unref();

async function liveHeap() {
  // Compiled code is dropped as it ages, which would hide a leak. This drops it all.
  Bun.shrink();
  await Bun.sleep(10);
  // Finalizers run between collections, and free more.
  for (let i = 0; i < 3; i++) {
    Bun.gc(true);
    await Bun.sleep(10);
  }
  return heapStats();
}

/** Follows the library's buffers and programs at the ABI, apart from the engine's own count. */
function watchDevice() {
  const buffers = new Map();
  const programs = new Map();
  let loaded = null;
  const { dlopen } = ffi;
  ffi.dlopen = (...args) => {
    const { symbols } = dlopen(...args);
    const after = (name, note) => ({
      [name]: (device, ...rest) => {
        const status = symbols[name](device, ...rest);
        if (!status) note(...rest);
        return status;
      },
    });
    return {
      symbols: {
        ...symbols,
        ...after("mf_buffer_create", (bytes, [handle]) => buffers.set(handle, { bytes })),
        ...after("mf_buffer_destroy", (handle) => buffers.delete(handle)),
        ...after("mf_program_create", (launches, _, [handle]) => {
          const words = new Set(
            new BigUint64Array(launches.buffer, launches.byteOffset, launches.length / 8),
          );
          const given = [...words].flatMap((word) => buffers.get(word) ?? []);
          programs.set(
            handle,
            given.filter((buffer) => !loaded?.has(buffer)),
          );
        }),
        ...after("mf_program_destroy", (handle) => programs.delete(handle)),
      },
    };
  };
  const bytesIn = (list) => [...list].reduce((sum, { bytes }) => sum + bytes, 0);
  // The first report comes before any request. What a program has been given since is its working memory.
  return () => {
    loaded ??= new Set(buffers.values());
    const working = new Set([...programs.values()].flat());
    return {
      programs: programs.size,
      deviceBytes: bytesIn(buffers.values()),
      workingBytes: bytesIn(working),
    };
  };
}

if (Bun.isMainThread) {
  let [threads, peakThreads] = [0, 0];
  globalThis.Worker = class extends Worker {
    constructor(entry, options) {
      super(entry, { ...options, preload: [import.meta.path] });
      peakThreads = Math.max(peakThreads, ++threads);
      this.addEventListener("close", () => threads--);
    }
  };
  // A schema thread that left after its idle minute would free 4 GB of address space, which would hide any growth.
  const { setTimeout } = globalThis;
  globalThis.setTimeout = (run, delay, ...rest) =>
    setTimeout(run, delay >= 60_000 ? 2 ** 31 - 1 : delay, ...rest);
  process.on("SIGUSR2", () => channel.postMessage("report"));
  channel.onmessage = async ({ data }) => {
    const { objectCount: mainObjects, heapSize: mainBytes, mimalloc } = await liveHeap();
    const whole = { allocatedBytes: mimalloc.allocated.current, residentBytes: process.memoryUsage.rss() };
    const report = { ...data, mainObjects, mainBytes, peakThreads, ...whole };
    process.stderr.write(`memory ${JSON.stringify(report)}\n`);
  };
} else {
  const device = watchDevice();
  channel.onmessage = async ({ data }) => {
    if (data !== "report") return;
    const { objectCount: engineObjects, heapSize: engineBytes } = await liveHeap();
    // The grammars' threads have no device to report on, but their garbage would count in the whole.
    if (device().deviceBytes > 0) channel.postMessage({ ...device(), engineObjects, engineBytes });
  };
}
