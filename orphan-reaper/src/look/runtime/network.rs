//! Asks the runtime whether it can give pods a network. The kubelet asks the same, by CRI's `Status`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use common::grpc;
use futures::future::join_all;
use tonic::codegen::http::uri::PathAndQuery;
use tonic_prost::ProstCodec;

const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, prost::Message)]
struct StatusResponse {
    #[prost(message, optional, tag = "1")]
    status: Option<RuntimeStatus>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct RuntimeStatus {
    #[prost(message, repeated, tag = "1")]
    conditions: Vec<RuntimeCondition>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct RuntimeCondition {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(bool, tag = "2")]
    status: bool,
}

/// Whether any of the runtimes at `endpoints` has a network, or `None` if none says.
pub async fn is_ready(endpoints: &[PathBuf]) -> Option<bool> {
    join_all(endpoints.iter().map(|endpoint| ask(endpoint))).await.into_iter().flatten().max()
}

async fn ask(endpoint: &Path) -> Option<bool> {
    let mut client = tonic::client::Grpc::new(grpc::channel(endpoint));
    client.ready().await.ok()?;
    let method = PathAndQuery::from_static("/runtime.v1.RuntimeService/Status");
    let codec = ProstCodec::<(), StatusResponse>::default();
    let call = client.unary(tonic::Request::new(()), method, codec);
    let conditions = grpc::within(STATUS_TIMEOUT, call).await.ok()?.status?.conditions;
    conditions.iter().find(|it| it.kind == "NetworkReady").map(|it| it.status)
}
