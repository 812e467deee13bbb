//! The names that the driver uses in Kubernetes. They are a public interface.

pub const DRIVER: &str = "local.csi.relight.dev";
/// The label that names a node, on its Node and on its volumes.
pub const TOPOLOGY_KEY: &str = "topology.relight.dev/node";
/// The namespace of the nodes' service accounts and CSIStorageCapacity objects.
pub const NAMESPACE: &str = "relight-system";
/// The attribute in which a PV names the pool that has its data.
pub const POOL_ATTRIBUTE: &str = "relight.dev/pool";
/// This keeps a PV with policy Delete until its data is gone, even if the PV is deleted before its
/// claim.
pub const FINALIZER: &str = "relight.dev/delete-data";
