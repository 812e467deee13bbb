//! Finds and reads the files that the control plane and the kubelet need to start.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use common::disk::{durable, small_file};
use common::text;

use super::decide::Copies;
use super::formats::{self, State};
use crate::cli::Settings;

/// A larger file is not kept. kubeadm's have a few KiB.
const SIZE_LIMIT: u64 = 256 << 10;

#[derive(Clone, Debug)]
pub struct File {
    pub text: String,
    pub state: State,
}

pub type Found = BTreeMap<PathBuf, File>;

/// Each folder, with the endings of the names that are kept there.
pub fn folders(settings: &Settings) -> [(PathBuf, &'static [&'static str]); 5] {
    const PKI: &[&str] = &[".crt", ".key", ".pub"];
    let kubernetes = &settings.kubernetes_dir;
    [
        (kubernetes.clone(), &[".conf"]),
        (kubernetes.join("manifests"), &[".yaml", ".yml", ".json"]),
        (kubernetes.join("pki"), PKI),
        (kubernetes.join("pki/etcd"), PKI),
        (settings.kubelet.root().into(), &["config.yaml", "kubeadm-flags.env"]),
    ]
}

pub fn look(settings: &Settings, copies: &Copies) -> io::Result<Found> {
    let mut found = Found::new();
    for (folder, endings) in folders(settings) {
        for entry in durable::missing_is_fine(fs_err::read_dir(folder))?.into_iter().flatten() {
            let path = entry?.path();
            let is_kept =
                |name: &str| !name.starts_with('.') && endings.iter().any(|it| name.ends_with(it));
            if path.file_name().and_then(|it| it.to_str()).is_some_and(is_kept) && path.is_file() {
                found.extend(read(&path, copies.get(&path))?.map(|file| (path, file)));
            }
        }
    }
    Ok(found)
}

pub fn read(path: &Path, copy: Option<&String>) -> io::Result<Option<File>> {
    let content = match small_file::read(path, SIZE_LIMIT) {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::FileTooLarge) =>
        {
            return Ok(None);
        }
        content => content?,
    };
    let text = text::decode(&content);
    Ok(Some(File { state: formats::state(path, &text, content.len(), copy), text }))
}
