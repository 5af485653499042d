import Foundation
import Metal

/// A GPU's kernels. A library is compiled, and a pipeline built, when a program first names it.
final class Pipelines {
  private let gpu: any MTLDevice
  private var libraries: [String: Result<any MTLLibrary, HostError>] = [:]
  /// A kernel that does not build, for want of registers perhaps, fails only the programs that name it.
  private(set) var built: [String: Result<any MTLComputePipelineState, HostError>] = [:]
  /// Why there are no kernels on tensor ops, which is no reason to give up the GPU.
  let noTensorOps: String?

  init(on gpu: any MTLDevice) throws {
    self.gpu = gpu
    noTensorOps = whyNoTensorOps(gpu)
    // The smallest kernel shows whether this GPU can run any.
    if case .failure(let problem) = pipeline("probe") {
      let remedy =
        gpu.supportsFamily(.apple7)
        ? "Use --backend cpu, and report this message."
        : "The kernels need an M1 or later, and no virtual machine. Use --backend cpu."
      throw HostError("\(gpu.name) cannot run the Metal kernels: \(problem.message). \(remedy)")
    }
  }

  func pipeline(_ kernel: String) -> Result<any MTLComputePipelineState, HostError> {
    if let known = built[kernel] { return known }
    guard let name = kernelLibraries[kernel] else {
      return .failure(HostError("There is no Metal kernel named \(kernel)."))
    }
    let result = library(name).flatMap { compiled in build(kernel, from: compiled, on: gpu) }
    built[kernel] = result
    return result
  }

  private func library(_ name: String) -> Result<any MTLLibrary, HostError> {
    if let known = libraries[name] { return known }
    // Metal 4.0 by number, since SDKs before macOS 26 have no name for it.
    let version: MTLLanguageVersion = name.hasPrefix("tensor") ? MTLLanguageVersion(rawValue: 4 << 16)! : .version3_0
    let result = compile(kernelSources[name]!, as: version, on: gpu)
    libraries[name] = result
    return result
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

private func whyNoTensorOps(_ gpu: any MTLDevice) -> String? {
  guard hasTensorUnits(gpu) else { return "\(gpu.name) has no tensor units, which came with the M5." }
  return systemHasTensorOps() && MTLLanguageVersion(rawValue: 4 << 16) != nil ? nil : "They need macOS 26.2 or later."
}

/// Compiles text that the build put in the library. The run-time compiler needs no Xcode.
private func compile(
  _ source: String, as version: MTLLanguageVersion, on gpu: any MTLDevice
) -> Result<any MTLLibrary, HostError> {
  let options = MTLCompileOptions()
  // The default version follows the SDK that Bun was linked with.
  options.languageVersion = version
  // Fast math would reorder the sums that make a row the same at every width.
  options.fastMathEnabled = false
  do {
    return .success(try gpu.makeLibrary(source: source, options: options))
  } catch {
    return .failure(HostError("they do not compile (\(error.localizedDescription))"))
  }
}

private func build(
  _ kernel: String, from library: any MTLLibrary, on gpu: any MTLDevice
) -> Result<any MTLComputePipelineState, HostError> {
  guard let function = library.makeFunction(name: kernel) else {
    return .failure(HostError("\(kernel) is missing"))
  }
  do {
    let pipeline = try gpu.makeComputePipelineState(function: function)
    guard pipeline.threadExecutionWidth == 32 else {
      return .failure(HostError("its SIMD-groups have \(pipeline.threadExecutionWidth) threads, not 32"))
    }
    return .success(pipeline)
  } catch {
    return .failure(HostError("\(kernel) does not build (\(error.localizedDescription))"))
  }
}
