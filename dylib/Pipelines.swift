import Foundation
import Metal

/// Compiles the kernels that the build put in `kernelSource`. The run-time compiler needs no Xcode.
func buildPipelines(on gpu: any MTLDevice) throws -> [String: any MTLComputePipelineState] {
  let options = MTLCompileOptions()
  // The default version follows the SDK that Bun was linked with.
  options.languageVersion = .version3_0
  // Fast math would reorder the sums that make a row the same at every width.
  options.fastMathEnabled = false

  let remedy =
    gpu.supportsFamily(.apple7)
    ? "Use --backend cpu, and report this message."
    : "The kernels need an M1 or later, and no virtual machine. Use --backend cpu."
  func refusal(_ problem: String) -> HostError {
    return HostError("\(gpu.name) cannot run the Metal kernels: \(problem). \(remedy)")
  }

  let library: any MTLLibrary
  do {
    library = try gpu.makeLibrary(source: kernelSource, options: options)
  } catch {
    throw refusal("they do not compile (\(error.localizedDescription))")
  }
  var pipelines: [String: any MTLComputePipelineState] = [:]
  for name in library.functionNames {
    guard let function = library.makeFunction(name: name) else { throw refusal("\(name) is missing") }
    let pipeline: any MTLComputePipelineState
    do {
      pipeline = try gpu.makeComputePipelineState(function: function)
    } catch {
      throw refusal("\(name) does not build (\(error.localizedDescription))")
    }
    guard pipeline.threadExecutionWidth == 32 else {
      throw refusal("its SIMD-groups have \(pipeline.threadExecutionWidth) threads, not 32")
    }
    pipelines[name] = pipeline
  }
  return pipelines
}
