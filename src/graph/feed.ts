import { encodeStep, type SegmentInput, type Step, type StepShape, stepBytes, stepIn } from "./step.ts";
import type { DeviceBuffer, Region } from "./tensor.ts";

/**
 * The integers that a program reads from the host. Recording lays them out in one buffer and says how each
 * follows from an `Input`, so that a run needs one copy to the device.
 */
export class Feed<Input> {
  private sections: readonly { readonly at: number; readonly fill: (input: Input) => ArrayLike<number> }[] =
    [];
  private length = 0;

  constructor(private readonly buffer: DeviceBuffer) {}

  /** Up to `count` integers. Those that `fill` leaves out are 0. */
  integers(count: number, fill: (input: Input) => ArrayLike<number>): Region {
    const at = this.length;
    this.sections = [...this.sections, { at, fill }];
    this.length += count;
    return { buffer: this.buffer, offset: 4 * at };
  }

  step(shape: StepShape, segments: (input: Input) => readonly SegmentInput[]): Step {
    return stepIn(
      this.integers(stepBytes(shape) / 4, (input) => encodeStep(shape, segments(input))),
      shape,
    );
  }

  encode(input: Input): Int32Array {
    const words = new Int32Array(this.length);
    for (const { at, fill } of this.sections) words.set(fill(input), at);
    return words;
  }
}
