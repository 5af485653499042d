import Metal

/// Asks macOS to keep buffers wired, so that a pass does not begin by faulting the weights back in.
protocol Residency {
  func add(_ buffer: any MTLBuffer)
  func remove(_ buffer: any MTLBuffer)
  /// Called before each submit.
  func request()
}

// Residency sets are in the SDK that comes with Swift 6, and in macOS 15.
#if compiler(>=6.0)
  @available(macOS 15.0, *)
  private final class ResidencySet: Residency {
    private let members: any MTLResidencySet
    private var grown = false

    init(_ members: any MTLResidencySet) {
      self.members = members
    }

    deinit {
      members.endResidency()
    }

    func add(_ buffer: any MTLBuffer) {
      members.addAllocation(buffer)
      grown = true
    }

    func remove(_ buffer: any MTLBuffer) {
      members.removeAllocation(buffer)
      members.commit()
    }

    func request() {
      guard grown else { return }
      members.commit()
      members.requestResidency()
      grown = false
    }
  }
#endif

/// Nil where the system has no residency sets. Metal then wires what each command buffer uses.
func makeResidency(on gpu: any MTLDevice, for queue: any MTLCommandQueue) -> (any Residency)? {
  #if compiler(>=6.0)
    if #available(macOS 15.0, *), gpu.supportsFamily(.apple7) {
      guard let members = try? gpu.makeResidencySet(descriptor: MTLResidencySetDescriptor()) else { return nil }
      queue.addResidencySet(members)
      return ResidencySet(members)
    }
  #endif
  return nil
}
