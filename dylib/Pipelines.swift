import Foundation
import Metal

/// A kernel that does not build, for want of registers perhaps, fails only the programs that name it.
typealias Built = [String: Result<any MTLComputePipelineState, HostError>]

/// A GPU's kernels. Those of an option are compiled when a program first names one.
final class Pipelines {
  private let gpu: any MTLDevice
  private(set) var built: Built
  /// Why there are no kernels on tensor ops, which is no reason to give up the GPU.
  private(set) var noTensorOps: String? = nil

  init(on gpu: any MTLDevice) throws {
    self.gpu = gpu
    built = try simdgroupPipelines(kernelSources["simdgroup"]!, on: gpu)
    do {
      built.merge(try tensorPipelines(kernelSources["tensor"]!, on: gpu)) { first, _ in first }
    } catch let refusal as HostError {
      noTensorOps = refusal.message
    }
  }

  /// An option's kernels, and its libraries, end with its name.
  func named(_ kernel: String) throws -> any MTLComputePipelineState {
    if let pipeline = built[kernel] { return try pipeline.get() }
    let tensor = kernel.hasPrefix("tensor_")
    let option = kernel.split(separator: "_").last ?? ""
    if let source = kernelSources["\(tensor ? "tensor" : "simdgroup")_\(option)"] {
      let more = try tensor ? tensorPipelines(source, on: gpu) : simdgroupPipelines(source, on: gpu)
      built.merge(more) { first, _ in first }
    }
    guard let pipeline = built[kernel] else { throw HostError("There is no Metal kernel named \(kernel).") }
    return try pipeline.get()
  }
}

/// Apple10 by number, since SDKs before macOS 26 have no name for it. Earlier GPUs compile tensor ops too, but
/// have no units for them.
func hasTensorUnits(_ gpu: any MTLDevice) -> Bool {
  guard let apple10 = MTLGPUFamily(rawValue: 1010) else { return false }
  return gpu.supportsFamily(apple10)
}

/// macOS 26 may call itself 16 to an executable that was linked with an older SDK, as Bun can be, and that
/// includes `#available` in its libraries. The kernel's version is never disguised: macOS 26.2 has Darwin 25.2.
private func systemHasTensorOps() -> Bool {
  var release = [CChar](repeating: 0, count: 64)
  var size = release.count - 1
  // A sandbox may refuse to say. The trial compile and the self-test still decide.
  guard sysctlbyname("kern.osrelease", &release, &size, nil, 0) == 0 else { return true }
  let text = String(decoding: release.prefix { $0 != 0 }.map { UInt8(bitPattern: $0) }, as: UTF8.self)
  let numbers: [Int] = text.split(separator: ".").compactMap { Int($0) }
  return !numbers.lexicographicallyPrecedes([25, 2])
}

/// Kernels that every GPU must run.
private func simdgroupPipelines(_ source: String, on gpu: any MTLDevice) throws -> Built {
  do {
    return try compile(source, as: .version3_0, on: gpu)
  } catch let problem as HostError {
    let remedy =
      gpu.supportsFamily(.apple7)
      ? "Use --backend cpu, and report this message."
      : "The kernels need an M1 or later, and no virtual machine. Use --backend cpu."
    throw HostError("\(gpu.name) cannot run the Metal kernels: \(problem.message). \(remedy)")
  }
}

private func tensorPipelines(_ source: String, on gpu: any MTLDevice) throws -> Built {
  guard hasTensorUnits(gpu) else { throw HostError("\(gpu.name) has no tensor units, which came with the M5.") }
  guard systemHasTensorOps(), let metal4 = MTLLanguageVersion(rawValue: 4 << 16) else {
    throw HostError("They need macOS 26.2 or later.")
  }
  do {
    return try compile(source, as: metal4, on: gpu)
  } catch let problem as HostError {
    throw HostError("The trial compile failed: \(problem.message). Please report this message.")
  }
}

/// Compiles text that the build put in the library. The run-time compiler needs no Xcode.
private func compile(_ source: String, as version: MTLLanguageVersion, on gpu: any MTLDevice) throws -> Built {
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
  var pipelines: Built = [:]
  for name in library.functionNames {
    guard let function = library.makeFunction(name: name) else { throw HostError("\(name) is missing") }
    let pipeline: any MTLComputePipelineState
    do {
      pipeline = try gpu.makeComputePipelineState(function: function)
    } catch {
      pipelines[name] = .failure(HostError("\(name) does not build (\(error.localizedDescription))"))
      continue
    }
    guard pipeline.threadExecutionWidth == 32 else {
      throw HostError("its SIMD-groups have \(pipeline.threadExecutionWidth) threads, not 32")
    }
    pipelines[name] = .success(pipeline)
  }
  return pipelines
}
