import Foundation
import Metal

typealias Pipelines = [String: any MTLComputePipelineState]

/// The kernels that every GPU must run.
func simdgroupPipelines(on gpu: any MTLDevice) throws -> Pipelines {
  do {
    return try compile(simdgroupSource, as: .version3_0, on: gpu)
  } catch let problem as HostError {
    let remedy =
      gpu.supportsFamily(.apple7)
      ? "Use --backend cpu, and report this message."
      : "The kernels need an M1 or later, and no virtual machine. Use --backend cpu."
    throw HostError("\(gpu.name) cannot run the Metal kernels: \(problem.message). \(remedy)")
  }
}

/// The kernels on tensor ops. Throws why there are none, which is no reason to give up the GPU.
func tensorPipelines(on gpu: any MTLDevice) throws -> Pipelines {
  // Apple10 and Metal 4.0 by number, since SDKs before macOS 26 have no names for them. Earlier GPUs compile
  // tensor ops too, but have no units for them.
  guard let apple10 = MTLGPUFamily(rawValue: 1010), gpu.supportsFamily(apple10) else {
    throw HostError("\(gpu.name) has no tensor units, which came with the M5.")
  }
  guard #available(macOS 26.2, *), let version = MTLLanguageVersion(rawValue: 4 << 16) else {
    throw HostError("They need macOS 26.2 or later.")
  }
  do {
    return try compile(tensorSource, as: version, on: gpu)
  } catch let problem as HostError {
    throw HostError("The trial compile failed: \(problem.message). Please report this message.")
  }
}

/// Compiles text that the build put in the library. The run-time compiler needs no Xcode.
private func compile(_ source: String, as version: MTLLanguageVersion, on gpu: any MTLDevice) throws -> Pipelines {
  let options = MTLCompileOptions()
  // The default version follows the SDK that Bun was linked with.
  options.languageVersion = version
  // Fast math would reorder the sums that make a row the same at every width.
  options.fastMathEnabled = false

  let library: any MTLLibrary
  do {
    library = try gpu.makeLibrary(source: source, options: options)
  } catch {
    throw HostError("they do not compile (\(error.localizedDescription))")
  }
  var pipelines: Pipelines = [:]
  for name in library.functionNames {
    guard let function = library.makeFunction(name: name) else { throw HostError("\(name) is missing") }
    let pipeline: any MTLComputePipelineState
    do {
      pipeline = try gpu.makeComputePipelineState(function: function)
    } catch {
      throw HostError("\(name) does not build (\(error.localizedDescription))")
    }
    guard pipeline.threadExecutionWidth == 32 else {
      throw HostError("its SIMD-groups have \(pipeline.threadExecutionWidth) threads, not 32")
    }
    pipelines[name] = pipeline
  }
  return pipelines
}
