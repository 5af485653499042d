import { expect, test } from "bun:test";
import { readImage } from "../../src/chat/images/read.ts";
import { fixtureImage, RECORDING } from "../support/vision.ts";

test.each(Object.entries(RECORDING.images))(
  "%s has the pixels of transformers' processor",
  async (name, wanted) => {
    const { rows, columns, pixels } = await readImage(fixtureImage(name));
    expect({ rows, columns, pixels: Bun.SHA256.hash(pixels, "hex") }).toEqual(wanted);
  },
);
