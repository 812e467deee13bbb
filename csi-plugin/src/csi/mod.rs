//! The three CSI services, which turn gRPC requests into operations on volumes.

mod controller;
mod fields;
mod health;
mod identity;
mod node;
mod snapshots;

use common::api::Credential;
use proto::csi::controller_server::ControllerServer;
use proto::csi::identity_server::IdentityServer;
use proto::csi::node_server::NodeServer;
use tonic::service::Routes;

use self::node::NodeService;
use crate::drivers::Drivers;

pub fn routes(drivers: &Drivers, credential: &Credential) -> Routes {
    let node = NodeService { drivers: drivers.clone(), credential: credential.clone() };
    Routes::new(IdentityServer::new(drivers.clone()))
        .add_service(ControllerServer::new(drivers.clone()))
        .add_service(NodeServer::new(node))
}
