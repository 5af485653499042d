import Foundation
import Metal

/// macOS unwires a set that has been idle for a second, and wiring it again takes 10 to 20 ms a gigabyte.
private let renewalSeconds = 0.5
/// Longer than a pause in a chat. After that the memory is left to other programs.
private let idleSeconds = 600.0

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
  private final class ResidencySet: Residency, @unchecked Sendable {
    private let members: any MTLResidencySet
    private let timer: any DispatchSourceTimer
    /// A residency set is not thread-safe, and the timer has a thread of its own.
    private let lock = NSLock()
    private var grown = false
    private var renewalsLeft = 0

    init(_ members: any MTLResidencySet) {
      self.members = members
      let queue = DispatchQueue(label: "mlxfast.residency", qos: .userInitiated, autoreleaseFrequency: .workItem)
      timer = DispatchSource.makeTimerSource(queue: queue)
      timer.schedule(deadline: .now() + renewalSeconds, repeating: renewalSeconds)
      timer.setEventHandler { [weak self] in self?.renew() }
      timer.resume()
    }

    deinit {
      timer.cancel()
      members.endResidency()
    }

    func add(_ buffer: any MTLBuffer) {
      locked {
        members.addAllocation(buffer)
        grown = true
      }
    }

    func remove(_ buffer: any MTLBuffer) {
      locked {
        members.removeAllocation(buffer)
        members.commit()
      }
    }

    func request() {
      locked {
        if grown || renewalsLeft == 0 { wire() }
        renewalsLeft = Int(idleSeconds / renewalSeconds)
      }
    }

    private func renew() {
      locked {
        guard renewalsLeft > 0 else { return }
        renewalsLeft -= 1
        wire()
      }
    }

    private func wire() {
      if grown { members.commit() }
      grown = false
      members.requestResidency()
    }

    private func locked(_ body: () -> Void) {
      lock.lock()
      defer { lock.unlock() }
      body()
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
