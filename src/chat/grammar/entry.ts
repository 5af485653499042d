/** A thread that does not keep the process alive. tools/build.ts gives the executable an entry of the same name. */
export function grammarWorker(): Worker {
  const worker = new Worker(new URL("./grammar-worker.ts", import.meta.url));
  worker.unref();
  return worker;
}
