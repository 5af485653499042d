export const DEFAULT_LIMITS = {
  bodyBytes: 64 * 2 ** 20,
  /** All the bodies that are arriving, or being turned into prompts. */
  uploadBytes: 256 * 2 ** 20,
  /**
   * How long a client may send nothing, or read nothing of its reply. It is longer than proxies and clients keep
   * an unused connection, so that they are the ones to close it.
   */
  idleSeconds: 120,
  /** Arrays and objects inside each other, in a body or in a past call's arguments. */
  nesting: 64,
  /** Items and keys in one body. */
  values: 500_000,
  /** Replies to one request: `n` times the prompts. */
  choices: 16,
  /** Images fetched by URL for one request, the size of each, and the time for each. */
  images: 16,
  imageBytes: 20 * 2 ** 20,
  imageMs: 15_000,
  /** PDFs in one request, and the time and memory to read each. */
  pdfs: 64,
  pdfMs: 20_000,
  pdfBytes: 1024 * 2 ** 20,
  /** All the responses that are kept for `previous_response_id`. */
  storedBytes: 256 * 2 ** 20,
  /** The longest silence on a stream. */
  keepAliveMs: 5_000,
  /** How long a reply that is not streamed holds back its status line. Proxies often give up at 60 s. */
  headersMs: 45_000,
  /** An engine that has work, and finishes no step in this time, is taken to have hung. */
  silenceMs: 60_000,
  drainMs: 60_000,
};

export type Limits = Readonly<typeof DEFAULT_LIMITS>;
