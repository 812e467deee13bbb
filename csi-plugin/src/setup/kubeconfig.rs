//! The file that holds a node's credential.

use std::path::Path;

use anyhow::ensure;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use common::disk::durable::{self, missing_is_fine};
use common::disk::small_file;
use serde_json::json;

fn user(node: &str) -> String {
    format!("csi-node-{node}")
}

/// Refuses to replace anything but this node's own credential. By mistake, the path may name the
/// administrator's kubeconfig, or another node's credential.
pub fn check_replaceable(path: &Path, node: &str) -> anyhow::Result<()> {
    let content = missing_is_fine(small_file::read(path, 1 << 20))?.unwrap_or_default();
    let parsed = serde_json::from_slice::<serde_json::Value>(&content).unwrap_or_default();
    ensure!(
        content.is_empty()
            || parsed.pointer("/users/0/name").is_some_and(|name| *name == user(node)),
        "{} exists and is not the credential of node {node}; give another --node-kubeconfig, or remove that file",
        path.display()
    );
    Ok(())
}

/// Writes the node's kubeconfig. It takes only the server's address and CA from the administrator's.
pub fn write(
    path: &Path,
    node: &str,
    admin: &kube::Config,
    server: Option<&str>,
    token: &str,
) -> anyhow::Result<()> {
    let authorities =
        admin.root_cert.as_ref().map(|all| all.iter().map(|der| pem(der)).collect::<String>());
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "cluster", "cluster": {
            "server": server.map_or_else(|| admin.cluster_url.to_string(), String::from),
            "certificate-authority-data": authorities.map(|text| STANDARD.encode(text)),
            "insecure-skip-tls-verify": admin.accept_invalid_certs,
            "tls-server-name": admin.tls_server_name.as_ref().filter(|_| server.is_none()),
        }}],
        "users": [{"name": user(node), "user": {"token": token}}],
        "contexts": [{"name": "csi-plugin", "context": {"cluster": "cluster", "user": user(node)}}],
        "current-context": "csi-plugin",
    });
    durable::create_folder(durable::parent(path), 0o755)?;
    Ok(durable::write(path, format!("{kubeconfig:#}\n").as_bytes())?)
}

fn pem(der: &[u8]) -> String {
    let lines: Vec<_> = der.chunks(48).map(|line| STANDARD.encode(line)).collect();
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use common::testing::check_size_limit;

    use super::*;

    #[test]
    fn only_this_nodes_own_credential_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kubeconfig");
        check_replaceable(&path, "a").unwrap();
        write(
            &path,
            "a",
            &kube::Config::new("https://127.0.0.1:1".parse().unwrap()),
            None,
            "token",
        )
        .unwrap();
        kube::config::Kubeconfig::read_from(&path).unwrap();
        check_replaceable(&path, "a").unwrap();
        assert!(check_replaceable(&path, "b").is_err());
        std::fs::write(&path, "users: [{name: admin}]").unwrap();
        assert!(check_replaceable(&path, "a").is_err());
    }

    #[test]
    fn a_credential_past_1_mib_is_not_replaced() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let own = br#"{"users": [{"name": "csi-node-a"}]}"#;
        check_size_limit(file.path(), own, 1 << 20, || check_replaceable(file.path(), "a"))
            .unwrap();
    }
}
