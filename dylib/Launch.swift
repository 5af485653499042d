import Foundation
import Metal

/// Matmuls and attention over a prompt or an image.
private func isLong(_ kernel: String) -> Bool {
  let parts: [String] = ["_prefill", "linear_tiles", "patch_attend"]
  return !kernel.hasPrefix("rotate") && parts.contains { part in kernel.range(of: part) != nil }
}

/// One launch with its names and handles resolved, so that encoding it looks nothing up.
struct Launch {
  private struct Binding {
    let buffer: any MTLBuffer
    let offset: Int
  }

  let kernel: String
  let mayRunLong: Bool
  private let pipeline: any MTLComputePipelineState
  private let bindings: [Binding]
  private let scalars: [UInt32]
  private let grid: MTLSize
  private let threads: MTLSize

  init(
    _ launch: mf_launch, pipelines: Pipelines,
    buffer: (UInt64) throws -> any MTLBuffer
  ) throws {
    let name = elements(of: launch.kernel, as: UInt8.self).prefix { $0 != 0 }
    let kernel = String(decoding: name, as: UTF8.self)
    let pipeline = try pipelines.pipeline(kernel).get()
    // Metal may skip a dispatch with too many threads and report nothing.
    let most = pipeline.maxTotalThreadsPerThreadgroup
    guard Int(launch.threads) <= most else {
      throw HostError("\(kernel) needs \(launch.threads) threads to a threadgroup, but this GPU allows it \(most).")
    }

    var bindings: [Binding] = []
    for binding in elements(of: launch.bindings, as: mf_binding.self).prefix(Int(launch.binding_count)) {
      bindings.append(Binding(buffer: try buffer(binding.buffer), offset: Int(binding.offset)))
    }
    self.kernel = kernel
    mayRunLong = isLong(kernel)
    self.pipeline = pipeline
    self.bindings = bindings
    scalars = Array(elements(of: launch.scalars, as: UInt32.self).prefix(Int(launch.scalar_count)))
    grid = MTLSize(width: Int(launch.grid.0), height: Int(launch.grid.1), depth: Int(launch.grid.2))
    threads = MTLSize(width: Int(launch.threads), height: 1, depth: 1)
  }

  func encode(into encoder: any MTLComputeCommandEncoder) {
    encoder.setComputePipelineState(pipeline)
    for (slot, binding) in bindings.enumerated() {
      encoder.setBuffer(binding.buffer, offset: binding.offset, index: slot)
    }
    encoder.setBytes(scalars, length: 4 * scalars.count, index: bindings.count)
    encoder.dispatchThreadgroups(grid, threadsPerThreadgroup: threads)
  }
}

func buffersBound(by launch: mf_launch) -> [UInt64] {
  let bindings: [mf_binding] = elements(of: launch.bindings, as: mf_binding.self)
  return bindings.prefix(Int(launch.binding_count)).map { binding in binding.buffer }
}

/// Swift sees a C array as a tuple.
private func elements<Tuple, Element>(of tuple: Tuple, as type: Element.Type) -> [Element] {
  return withUnsafeBytes(of: tuple) { bytes in Array(bytes.bindMemory(to: type)) }
}
