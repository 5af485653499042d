import type { Op } from "../graph/ops.ts";
import type { DeviceBuffer, Region, Rotated, Tensor } from "../graph/tensor.ts";
import type { Params } from "./params.ts";

/** A value in a program's working memory, a persistent place, or an absent optional argument. */
export type Binding = Tensor | Rotated | Region | DeviceBuffer | undefined;

export type Arguments<P extends Params> = { readonly [K in keyof P["buffers"]]: Binding } & {
  readonly [K in keyof P["scalars"]]: number;
};

/** Arguments in the order of their struct. Scalars are bit patterns. */
export interface Bound {
  readonly bindings: readonly Binding[];
  readonly scalars: readonly number[];
}

export interface Shape {
  readonly grid: readonly [number, number?, number?];
  readonly threads?: number;
  readonly sharedBytes?: number;
}

export interface Launch extends Bound, Shape {
  readonly kernel: string;
}

/** The launches that carry out `op`. An op that was fused into another's launch has none, and follows that op. */
export interface Lowered {
  readonly op: Op;
  readonly launches: readonly Launch[];
}

export function bind<P extends Params>(params: P, args: Arguments<P>): Bound {
  const named = args as Record<string, unknown>;
  const bits = (value: number): number => new Uint32Array(Float32Array.of(value).buffer)[0];
  return {
    bindings: Object.keys(params.buffers).map((name) => named[name] as Binding),
    scalars: Object.entries(params.scalars).map(([name, type]) =>
      type === "float" ? bits(named[name] as number) : (named[name] as number),
    ),
  };
}

/** Arguments for a struct that is another with more integers at its end. */
export function extended({ bindings, scalars }: Bound, ...more: number[]): Bound {
  return { bindings, scalars: [...scalars, ...more] };
}

/** The same for more buffers at the end of its buffers. */
export function withBuffers({ bindings, scalars }: Bound, ...more: Binding[]): Bound {
  return { bindings: [...bindings, ...more], scalars };
}

export function launch(kernel: string, bound: Bound, shape: Shape): Launch {
  return { kernel, ...bound, ...shape };
}

export function ceilDiv(a: number, b: number): number {
  return Math.ceil(a / b);
}

export function roundUp(value: number, multiple: number): number {
  return ceilDiv(value, multiple) * multiple;
}
