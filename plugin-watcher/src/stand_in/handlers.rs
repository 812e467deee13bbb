//! Makes the calls that the kubelet makes to each type of plugin after validation.

use std::time::Duration;

use anyhow::{Context, ensure};
use common::grpc;
use common::grpc::socket;
use common::kubelet::plugin_info::Info;
use proto::device_plugin::Empty;
use proto::device_plugin::device_plugin_client::DevicePluginClient;
use proto::{csi, csi_v0};
use tokio::time::Instant;

use super::step::Step;
use crate::rules::{self, Accepted};

// The kubelet's own limits.
const CSI_TIMEOUT: Duration = Duration::from_secs(120);
pub const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_NODE_ID: usize = 256;

pub async fn register(
    info: &Info,
    accepted: &Accepted,
    print: &impl Fn(Step),
) -> anyhow::Result<()> {
    let channel = grpc::channel(&info.endpoint);
    match accepted {
        Accepted::Csi(version) => {
            let node_id = if version.major() == 0 {
                let mut driver = csi_v0::node_client::NodeClient::new(channel);
                let call = driver.node_get_info(csi_v0::NodeGetInfoRequest {});
                grpc::within(CSI_TIMEOUT, call).await.map(|info| info.node_id)
            } else {
                let mut driver = csi::node_client::NodeClient::new(channel);
                let call = driver.node_get_info(csi::NodeGetInfoRequest {});
                grpc::within(CSI_TIMEOUT, call).await.map(|info| info.node_id)
            };
            let node_id = node_id.context("NodeGetInfo failed")?;
            ensure!(
                (1..=LONGEST_NODE_ID).contains(&node_id.len()),
                "its node ID must have 1 to {LONGEST_NODE_ID} bytes"
            );
            print(Step::NodeInfo { node_id });
            rules::check_driver_name(&info.name).map_err(anyhow::Error::msg)
        }
        Accepted::Device => {
            let deadline = Instant::now() + DIAL_TIMEOUT;
            while !socket::is_served(&info.endpoint).unwrap_or(false) && Instant::now() < deadline {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            let mut plugin = DevicePluginClient::new(channel);
            let call = plugin.get_device_plugin_options(Empty {});
            grpc::within(DIAL_TIMEOUT, call)
                .await
                .context("GetDevicePluginOptions failed")
                .map(drop)
        }
        // The kubelet calls it only when a pod has a claim.
        Accepted::Dra(_) => Ok(()),
    }
}

/// Prints each list until the stream ends, or the first list alone. Returns whether all went well.
pub async fn list_devices(info: &Info, first_only: bool, print: &impl Fn(Step)) -> bool {
    let mut plugin = DevicePluginClient::new(grpc::channel(&info.endpoint));
    let follow = async {
        let mut lists = plugin.list_and_watch(Empty {}).await?.into_inner();
        while let Some(list) = lists.message().await? {
            let healthy = list.devices.iter().filter(|device| device.health == "Healthy").count();
            let ids: Vec<_> = list.devices.into_iter().map(|device| device.id).collect();
            print(Step::Devices { healthy, unhealthy: ids.len() - healthy, ids });
            if first_only {
                return Ok(());
            }
        }
        Err(tonic::Status::ok("the plugin closed it"))
    };
    let limit = if first_only { DIAL_TIMEOUT } else { Duration::MAX };
    let reason = match tokio::time::timeout(limit, follow).await {
        Ok(Ok(())) => return true,
        Ok(Err(status)) => common::text::brief(status.message()),
        Err(_) => format!("no list in {DIAL_TIMEOUT:?}"),
    };
    print(Step::StreamEnded { reason });
    false
}
