//! Notices when the kubelet is short of disk space.
//!
//! It then evicts pods and deletes their images. The replacements are not scheduled until the pressure
//! ends, so the watch on this node's pods shows nothing wrong meanwhile.

use std::convert::Infallible;

use common::api::Mirror;
use common::report::OpenProblems;
use k8s_openapi::api::core::v1::Node;

use super::ThisNode;
use crate::report::problems;

pub fn is_on(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|it| &it.conditions).flatten();
    conditions.any(|it| it.type_ == "DiskPressure" && it.status == "True")
}

/// Reports the pressure while it lasts, and keeps [`ThisNode::has_disk_pressure`] up to date.
pub async fn watch(
    this: &ThisNode,
    mut nodes: Mirror<'_, Node>,
    mut problem: OpenProblems,
) -> Infallible {
    loop {
        if let Some(has_pressure) = nodes.objects().map(|mut listed| listed.any(is_on)) {
            problem.set(has_pressure.then(|| problems::disk_pressure(&this.name)));
            this.has_disk_pressure.set(has_pressure);
        }
        // The watch on the pods meets the same errors, and reports them.
        let _ = nodes.changed().await;
    }
}
