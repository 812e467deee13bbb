//! The plugin's side of registration with the kubelet.

use std::path::Path;

use proto::registration::registration_server::{Registration, RegistrationServer};
use proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use tonic::service::Routes;
use tonic::{Request, Response, Result};

use crate::grpc::Listener;
use crate::kubelet::Kubelet;
use crate::program::UsageError;
use crate::service;

/// A plugin as it introduces itself.
#[derive(Clone, Copy, Debug)]
pub struct Plugin<'a> {
    /// `CSIPlugin` or `DevicePlugin`.
    pub kind: &'a str,
    pub name: &'a str,
    pub version: &'a str,
    pub endpoint: &'a Path,
}

/// A plugin's two sockets.
#[derive(Debug)]
pub struct Sockets {
    info: PluginInfo,
    service: Listener,
    registration: Listener,
}

impl Sockets {
    pub fn bind(kubelet: &Kubelet, plugin: Plugin<'_>) -> anyhow::Result<Self> {
        let endpoint = plugin.endpoint.to_str().ok_or_else(|| {
            let path = plugin.endpoint.display();
            UsageError(format!("the kubelet needs a socket path in UTF-8, which {path} is not"))
        })?;
        let info = PluginInfo {
            r#type: plugin.kind.into(),
            name: plugin.name.into(),
            endpoint: endpoint.into(),
            supported_versions: vec![plugin.version.into()],
        };
        // In this order: the kubelet calls the service as soon as it sees the registration socket.
        let service = Listener::bind(plugin.endpoint)?;
        let registration = Listener::bind(&kubelet.registration_socket(plugin.name))?;
        Ok(Self { info, service, registration })
    }

    /// Serves both sockets, and returns only with the reason why it no longer can.
    pub async fn serve(self, routes: Routes) -> anyhow::Error {
        let registrar = Routes::new(RegistrationServer::new(Registrar(self.info)));
        tokio::select! {
            error = self.registration.serve(registrar) => error,
            error = self.service.serve(routes) => error,
        }
    }
}

struct Registrar(PluginInfo);

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>> {
        Ok(Response::new(self.0.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>> {
        let (name, verdict) = (&self.0.name, request.into_inner());
        if verdict.plugin_registered {
            tracing::info!("the kubelet registered {name}");
        } else {
            let problem = format!("the kubelet refused {name}: {}", verdict.error);
            tracing::error!("{problem}");
            service::status(&problem);
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
