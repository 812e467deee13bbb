//! Our names in Kubernetes. They are public interface.

pub const DRIVER: &str = "local.csi.relight.dev";
/// The label that names a node, on its Node and on its volumes.
pub const TOPOLOGY_KEY: &str = "topology.relight.dev/node";
/// Holds the nodes' service accounts and capacities.
pub const NAMESPACE: &str = "relight-system";
/// The attribute in which a PV names the pool that has its data.
pub const POOL_ATTRIBUTE: &str = "relight.dev/pool";
/// Keeps a PV with policy Delete until its data has gone, even if it is deleted before its claim.
pub const FINALIZER: &str = "relight.dev/delete-data";
