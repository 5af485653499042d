const ORIENTATION_TAG = 0x112;
const ENTRY_BYTES = 12;

/** The EXIF orientation, 1 to 8. A damaged block counts as upright, as it does in viewers. */
export function orientationOf(exif: Buffer | undefined): number {
  if (!exif || exif.length < 8) return 1;
  const view = new DataView(exif.buffer, exif.byteOffset, exif.length);
  const littleEndian = exif.toString("latin1", 0, 2) === "II";
  const short = (at: number): number => (at + 2 <= exif.length ? view.getUint16(at, littleEndian) : 0);
  const directory = view.getUint32(4, littleEndian);
  for (let entry = 0; entry < short(directory); entry++) {
    const at = directory + 2 + entry * ENTRY_BYTES;
    if (short(at) !== ORIENTATION_TAG) continue;
    const value = short(at + 8);
    return value >= 1 && value <= 8 ? value : 1;
  }
  return 1;
}

/** The upright size. Stored pixel (x, y) is upright pixel `origin + x * across + y * down`, counted row by row. */
export interface Placement {
  readonly width: number;
  readonly height: number;
  readonly origin: number;
  readonly across: number;
  readonly down: number;
}

export function placementOf(orientation: number, storedWidth: number, storedHeight: number): Placement {
  const transposed = orientation >= 5;
  const [width, height] = transposed ? [storedHeight, storedWidth] : [storedWidth, storedHeight];
  const mirrored = [2, 3, 6, 7].includes(orientation);
  const inverted = [3, 4, 7, 8].includes(orientation);
  const origin = (mirrored ? width - 1 : 0) + (inverted ? (height - 1) * width : 0);
  const steps = [mirrored ? -1 : 1, inverted ? -width : width];
  const [across, down] = transposed ? steps.reverse() : steps;
  return { width, height, origin, across, down };
}
