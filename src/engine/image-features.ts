import type { ImageEncoder, Steps } from "../model/vision/image.ts";
import { endOf, type ImageInput } from "./image-rows.ts";
import type { PlacedImage } from "./request.ts";

/** One sequence's images, each encoded in steps just before prefill reaches it. */
export class ImageFeatures implements Disposable {
  /** For `Engine.open`. */
  readonly inputs: readonly ImageInput[];
  private readonly encoded = new Map<PlacedImage, Float32Array>();
  private steps: Steps<Float32Array> | undefined;
  private budget = 0;

  constructor(private readonly images: readonly PlacedImage[]) {
    this.inputs = images.map((image) => ({
      ...image,
      features: () => this.encoded.get(image) as Float32Array,
    }));
  }

  /** Whether an image is part of the way through, and so holds working memory. */
  get isEncoding(): boolean {
    return this.steps !== undefined;
  }

  /** The first image that prefill still needs, once it has come as far as `position`. */
  nextMissing(position: number): PlacedImage | undefined {
    return this.images.find((image) => endOf(image) > position && !this.encoded.has(image));
  }

  /** Does about `budget` multiply-adds for that image, and returns how many if more are to follow. */
  step(encoder: ImageEncoder, position: number, budget: number): number {
    const image = this.nextMissing(position) as PlacedImage;
    const steps = this.steps ?? encoder.encodeInSteps(image, () => this.budget);
    this.budget = budget;
    // After a step that throws, the image starts afresh.
    this.steps = undefined;
    const { done, value } = steps.next();
    if (done) this.encoded.set(image, value);
    else this.steps = steps;
    return done ? 0 : value;
  }

  dropBefore(position: number): void {
    for (const image of this.encoded.keys()) if (endOf(image) <= position) this.encoded.delete(image);
  }

  [Symbol.dispose](): void {
    this.steps?.return(new Float32Array());
    this.steps = undefined;
    this.encoded.clear();
  }
}
