/** The most characters of the log that may wait for its reader. */
const BACKLOG = 2 ** 20;

/** Writes lines to stderr. A reader that stalls or leaves costs lines, and never stops the server. */
export function serverLog(stream: NodeJS.WritableStream = process.stderr): (line: string) => void {
  let waiting = 0;
  let dropped = 0;
  stream.on("error", () => {});
  return (line) => {
    if (waiting > BACKLOG) {
      dropped++;
      return;
    }
    const text = `${dropped > 0 ? `${dropped} lines were dropped, because the log was not read.\n` : ""}${line}\n`;
    dropped = 0;
    waiting += text.length;
    stream.write(text, () => {
      waiting -= text.length;
    });
  };
}
