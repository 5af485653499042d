/** The vision tower's shape, from `vision_config`. */
export interface VisionConfig {
  readonly blocks: number;
  readonly hidden: number;
  readonly heads: number;
  readonly intermediate: number;
  /** Entries on each side of the square table of learned positions. */
  readonly positionSide: number;
  readonly output: number;
}

/** A vision tower that stays in its file until a tensor is asked for. */
export interface VisionSource {
  readonly config: VisionConfig;
  /** That of its file, if it has one apart from the model's. */
  readonly stamp?: string;
  /** F16 bit patterns of a tensor, by the MLX checkpoint's name after `vision_tower.`, and in that checkpoint's layout. */
  halves(name: string): Uint16Array;
}
