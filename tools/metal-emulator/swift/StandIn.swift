// A Metal device made of the emulated kernels. Like Metal's validation layer, it stops the process when a rule
// is broken. Work runs only when it is waited for, so a read that comes too early sees old data.
//
// METAL_STAND_IN_KERNELS is the emulator's library. METAL_STAND_IN_FAULT names a way for the GPU to misbehave.
// With METAL_STAND_IN_LOG, what changes only the speed is noted on stderr.

import Foundation

private enum Fault: String {
  case noDevice = "no-device"
  case noCompiler = "no-compiler"
  case wideSimdGroups = "wide-simd-groups"
  case fewThreads = "few-threads"
  case fewRegisters = "few-registers"
  case fewerRegisters = "fewer-registers"
  case watchdog
  case skippedMerge = "skipped-merge"
  case noTensorUnits = "no-tensor-units"
  case noTensorCompiler = "no-tensor-compiler"
  case noTensorTritsCompiler = "no-tensor-trits-compiler"
  case noTensorSlices = "no-tensor-slices"
  case oldSystem = "old-system"
  case skippedVision = "skipped-vision"
  case skippedTensorDense = "skipped-tensor-dense"
  case skippedTensorOps = "skipped-tensor-ops"
}

private let environment = ProcessInfo.processInfo.environment
private let fault = Fault(rawValue: environment["METAL_STAND_IN_FAULT"] ?? "")
private let slotLimit = 31
nonisolated(unsafe) private var openPools = 0

private func log(_ line: String) {
  if environment["METAL_STAND_IN_LOG"] != nil { FileHandle.standardError.write(Data("\(line)\n".utf8)) }
}

private struct Failure: LocalizedError {
  let errorDescription: String?
}

/// The functions of gpu.cpp.
private enum Kernels {
  nonisolated(unsafe) private static let library = dlopen(environment["METAL_STAND_IN_KERNELS"], RTLD_NOW)

  private static func symbol<Function>(_ name: String) -> Function {
    return unsafeBitCast(dlsym(library, name)!, to: Function.self)
  }

  typealias Text = UnsafePointer<CChar>?
  static let source: @convention(c) (UInt32) -> Text = symbol("gpu_source")
  static let kernel: @convention(c) (UInt32, UInt32) -> OpaquePointer? = symbol("gpu_kernel")
  static let name: @convention(c) (OpaquePointer) -> Text = symbol("gpu_kernel_name")
  static let slotCount: @convention(c) (OpaquePointer) -> UInt32 = symbol("gpu_slot_count")
  static let scalarBytes: @convention(c) (OpaquePointer) -> UInt32 = symbol("gpu_scalar_bytes")
  static let sharedBytes: @convention(c) (OpaquePointer) -> UInt32 = symbol("gpu_shared_bytes")
  static let dispatch: @convention(c) (OpaquePointer, UnsafeRawPointer, UnsafePointer<UInt32>, UInt32) -> Text =
    symbol("gpu_dispatch")
}

/// On macOS this comes with Foundation.
public func autoreleasepool<Result>(invoking body: () throws -> Result) rethrows -> Result {
  openPools += 1
  defer { openPools -= 1 }
  return try body()
}

/// So does this.
public func sysctlbyname(
  _ name: UnsafePointer<CChar>!, _ old: UnsafeMutableRawPointer!, _ oldSize: UnsafeMutablePointer<Int>!,
  _ new: UnsafeMutableRawPointer!, _ newSize: Int
) -> Int32 {
  let release = Array((fault == .oldSystem ? "25.1.0\0" : "25.2.0\0").utf8)
  guard String(cString: name) == "kern.osrelease", oldSize.pointee >= release.count else { return -1 }
  old.copyMemory(from: release, byteCount: release.count)
  oldSize.pointee = release.count
  return 0
}

/// And these.
public struct qos_class_t: Sendable {
  fileprivate let name: String
}

public let QOS_CLASS_USER_INTERACTIVE = qos_class_t(name: "user-interactive")

public func pthread_set_qos_class_self_np(_ qosClass: qos_class_t, _ relativePriority: Int32) -> Int32 {
  precondition((-15...0).contains(relativePriority), "the relative priority is out of range")
  log("thread \(qosClass.name)")
  return 0
}

/// There is no `MTLCreateSystemDefaultDevice`, since a host that called it would fail under SSH.
public func MTLCopyAllDevices() -> [any MTLDevice] {
  return fault == .noDevice ? [] : [Gpu()]
}

/// Its document is a folder with one file, which names each kernel that ran.
public final class MTLCaptureManager {
  nonisolated(unsafe) private static let only = MTLCaptureManager()
  private var document: URL?
  fileprivate var kernels: [String] = []

  public class func shared() -> MTLCaptureManager { only }
  public var isCapturing: Bool { document != nil }

  public func supportsDestination(_ destination: MTLCaptureDestination) -> Bool {
    return destination == .gpuTraceDocument && environment["MTL_CAPTURE_ENABLED"] == "1"
  }

  public func startCapture(with descriptor: MTLCaptureDescriptor) throws {
    guard let url = descriptor.outputURL, url.isFileURL, url.pathExtension == "gputrace", !isCapturing,
      supportsDestination(descriptor.destination), descriptor.captureObject is Gpu
    else { throw Failure(errorDescription: "The descriptor is invalid") }
    try FileManager.default.createDirectory(at: url, withIntermediateDirectories: false)
    (document, kernels) = (url, [])
  }

  public func stopCapture() {
    try! Data(kernels.joined(separator: "\n").utf8).write(to: document!.appendingPathComponent("kernels"))
    document = nil
  }
}

private final class Buffer: MTLBuffer {
  let length: Int
  private let memory: UnsafeMutableRawPointer

  init(length: Int) {
    self.length = length
    memory = .allocate(byteCount: length, alignment: 256)
    memory.initializeMemory(as: UInt8.self, repeating: 0, count: length)
  }

  deinit { memory.deallocate() }

  func contents() -> UnsafeMutableRawPointer { memory }
}

private final class Kernel: MTLFunction, MTLComputePipelineState {
  let entry: OpaquePointer
  let maxTotalThreadsPerThreadgroup = fault == .fewThreads ? 128 : 384
  let threadExecutionWidth = fault == .wideSimdGroups ? 64 : 32
  var name: String { String(cString: Kernels.name(entry)!) }
  var staticThreadgroupMemoryLength: Int { Int(Kernels.sharedBytes(entry)) }

  init(entry: OpaquePointer) { self.entry = entry }
}

private final class Library: MTLLibrary {
  private var kernels: [Kernel] = []

  init(index: UInt32) {
    while let entry = Kernels.kernel(index, UInt32(kernels.count)) { kernels.append(Kernel(entry: entry)) }
  }

  func makeFunction(name: String) -> (any MTLFunction)? { kernels.first { $0.name == name } }
}

private final class ResidencySet: MTLResidencySet {
  private var members: [ObjectIdentifier: any MTLAllocation] = [:]
  private(set) var uncommitted = false

  func addAllocation(_ allocation: any MTLAllocation) {
    members[ObjectIdentifier(allocation)] = allocation
    uncommitted = true
  }

  func removeAllocation(_ allocation: any MTLAllocation) {
    precondition(members.removeValue(forKey: ObjectIdentifier(allocation)) != nil, "not in the set")
    uncommitted = true
  }

  func commit() { uncommitted = false }

  func requestResidency() {
    precondition(!uncommitted, "residency requested before a commit")
    log("residency requested")
  }

  func endResidency() { precondition(members.isEmpty, "the set still holds buffers") }
}

private final class Commands: MTLCommandBuffer, MTLComputeCommandEncoder {
  private typealias Slot = (buffer: any MTLBuffer, offset: Int)

  private(set) var status = MTLCommandBufferStatus.notEnqueued
  private(set) var error: (any Error)?
  private(set) var gpuStartTime = 0.0
  private(set) var gpuEndTime = 0.0
  private let queue: Queue
  private var encoding = false
  private var kernel: Kernel?
  private var slots = [Slot?](repeating: nil, count: slotLimit)
  private var work: [(kernel: Kernel, slots: [Slot], grid: [UInt32], threads: UInt32)] = []

  init(queue: Queue) { self.queue = queue }

  func makeComputeCommandEncoder() -> (any MTLComputeCommandEncoder)? {
    precondition(!encoding && status == .notEnqueued, "an encoder is open, or the buffer is committed")
    encoding = true
    return self
  }

  func setComputePipelineState(_ state: any MTLComputePipelineState) { kernel = state as? Kernel }

  func setBuffer(_ buffer: (any MTLBuffer)?, offset: Int, index: Int) {
    precondition(offset % 4 == 0 && offset < buffer?.length ?? 1, "the offset is unaligned or too large")
    slots[index] = buffer.map { ($0, offset) }
  }

  func setBytes(_ bytes: UnsafeRawPointer, length: Int, index: Int) {
    precondition((1...4096).contains(length), "setBytes takes 1 to 4096 bytes")
    let copy = Buffer(length: length)
    copy.contents().copyMemory(from: bytes, byteCount: length)
    slots[index] = (copy, 0)
  }

  func dispatchThreadgroups(_ grid: MTLSize, threadsPerThreadgroup threads: MTLSize) {
    guard encoding, let kernel else { preconditionFailure("no encoder is open, or no pipeline is set") }
    let bound = slots.prefix(Int(Kernels.slotCount(kernel.entry))).map { slot -> Slot in
      guard let slot else { preconditionFailure("\(kernel.name) has an unbound slot") }
      return slot
    }
    precondition(bound.last!.buffer.length >= Kernels.scalarBytes(kernel.entry), "too few scalars")
    precondition(threads.height == 1 && threads.depth == 1, "threadgroups are one-dimensional here")
    // Metal can drop a dispatch with too many threads without a word.
    if threads.width > kernel.maxTotalThreadsPerThreadgroup { return }
    if fault == .skippedMerge && kernel.name == "attention_merge" { return }
    if fault == .skippedVision && kernel.name.hasPrefix("patch_") { return }
    if fault == .skippedTensorDense && kernel.name == "tensor_dense_24" { return }
    if fault == .skippedTensorOps && kernel.name.hasPrefix("tensor_") { return }
    work.append((kernel, bound, [grid.width, grid.height, grid.depth].map { UInt32($0) }, UInt32(threads.width)))
  }

  func endEncoding() { encoding = false }

  func commit() {
    precondition(!encoding && status == .notEnqueued, "an encoder is open, or the buffer is committed")
    precondition(!queue.residencySets.contains { $0.uncommitted }, "a residency set has staged changes")
    status = .committed
    let manager = MTLCaptureManager.shared()
    if manager.isCapturing { manager.kernels += work.map { $0.kernel.name } }
    queue.pending.append(self)
  }

  func waitUntilCompleted() {
    precondition(status != .notEnqueued, "waiting for a buffer that is not committed")
    while status == .committed { queue.pending.removeFirst().run() }
  }

  private func run() {
    gpuStartTime = Date.timeIntervalSinceReferenceDate
    // A long command buffer is killed, and those after it still run.
    let long = work.filter { $0.kernel.name.contains("_prefill") && $0.kernel.name != "rotate_prefill" }.count
    if work.count > 64 || long > 2 || (fault == .watchdog && work.count >= 32) {
      error = Failure(errorDescription: "Caused GPU Timeout Error")
    }
    for item in work where error == nil {
      let addresses = item.slots.map { $0.buffer.contents() + $0.offset }
      if let problem = Kernels.dispatch(item.kernel.entry, addresses, item.grid, item.threads) {
        error = Failure(errorDescription: String(cString: problem))
      }
    }
    gpuEndTime = Date.timeIntervalSinceReferenceDate
    status = error == nil ? .completed : .error
  }
}

private final class Queue: MTLCommandQueue {
  var pending: [Commands] = []
  var residencySets: [ResidencySet] = []

  func makeCommandBuffer() -> (any MTLCommandBuffer)? {
    precondition(openPools > 0, "a command buffer made outside an autorelease pool leaks")
    return Commands(queue: self)
  }

  func addResidencySet(_ residencySet: any MTLResidencySet) { residencySets.append(residencySet as! ResidencySet) }
}

private final class Gpu: MTLDevice {
  let name = "Metal stand-in"
  let maxBufferLength = 256 << 20
  let recommendedMaxWorkingSetSize: UInt64 = 512 << 20

  func supportsFamily(_ gpuFamily: MTLGPUFamily) -> Bool {
    return fault != .wideSimdGroups && (1007...(fault == .noTensorUnits || fault == .skippedVision ? 1009 : 1010)).contains(gpuFamily.rawValue)
  }

  func makeCommandQueue() -> (any MTLCommandQueue)? { Queue() }
  func makeResidencySet(descriptor: MTLResidencySetDescriptor) -> any MTLResidencySet { ResidencySet() }

  func makeComputePipelineState(function: any MTLFunction) throws -> any MTLComputePipelineState {
    let kernel = function as! Kernel
    let name = kernel.name
    log("pipeline \(name)")
    if (fault == .fewRegisters && name == "attention_prefill_24") || (fault == .fewerRegisters && name == "delta_net") {
      throw Failure(errorDescription: "Compute function exceeds available temporary registers")
    }
    return kernel
  }

  func makeBuffer(length: Int, options: MTLResourceOptions) -> (any MTLBuffer)? {
    precondition((1...maxBufferLength).contains(length), "a buffer is empty or too long")
    return Buffer(length: length)
  }

  func makeLibrary(source: String, options: MTLCompileOptions?) throws -> any MTLLibrary {
    let tensor: UInt32 = source.contains("<metal_tensor>") ? 1 : 0
    precondition(options?.languageVersion.rawValue == UInt(3 + tensor) << 16, "the language version is wrong")
    precondition(options?.fastMathEnabled == false, "fast math is on")
    var index: UInt32 = 0
    while let known = Kernels.source(index), String(cString: known) != source { index += 1 }
    precondition(Kernels.source(index) != nil, "the emulator was built from other kernels")
    let noTensors = fault == .noTensorCompiler || (fault == .noTensorTritsCompiler && source.contains("TRITS true"))
    let noSlices = fault == .noTensorSlices && source.contains("slice<")
    if fault == .noCompiler || ((noTensors || noSlices) && tensor == 1) {
      throw Failure(errorDescription: "program_source:1:1: error: planted")
    }
    return Library(index: index)
  }
}
