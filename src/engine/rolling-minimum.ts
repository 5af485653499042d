/** The least of the last few measurements, which ignores recording and other interruptions. */
export class RollingMinimum {
  private readonly recent: number[] = [];

  get value(): number | undefined {
    return this.recent.length > 0 ? Math.min(...this.recent) : undefined;
  }

  get count(): number {
    return this.recent.length;
  }

  add(measurement: number): void {
    if (this.recent.push(measurement) > 4) this.recent.shift();
  }
}
