//! Tells a file that a power cut has torn from one that is whole, and from one that has a typing mistake.

use std::path::Path;

use base64::Engine;
use common::pem;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{Error, InconsistentKeys};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Whole,
    Torn,
    /// It does not parse, but ends as an editor leaves a file. It is the administrator's.
    Mistaken,
}

/// `length` is that of the file, which may have other line ends than `text`.
pub fn state(path: &Path, text: &str, length: usize) -> State {
    if text.trim().is_empty() || text.contains('\0') {
        State::Torn
    } else if parses(path, text) {
        State::Whole
    } else if !text.ends_with('\n') || length.is_multiple_of(512) {
        State::Torn
    } else {
        State::Mistaken
    }
}

fn parses(path: &Path, text: &str) -> bool {
    let has = |label| pem::block(text.as_bytes(), label).is_some();
    match path.extension().and_then(|it| it.to_str()) {
        Some("crt") => has(pem::CERTIFICATE),
        Some("key") => has(pem::PRIVATE_KEY),
        Some("pub") => has("PUBLIC KEY"),
        Some("env") => true,
        // A kubeconfig that is cut short in a key is still YAML.
        Some("conf") => yaml(text).is_some_and(|it| {
            let is_whole = |field, label| {
                embedded(&it, field).is_none_or(|data| pem::block(&data, label).is_some())
            };
            let has_users =
                it.get("users").is_some() || it.get("kind").is_some_and(|kind| kind != "Config");
            has_users
                && is_whole("client-certificate-data", pem::CERTIFICATE)
                && is_whole("client-key-data", pem::PRIVATE_KEY)
        }),
        _ => yaml(text).is_some(),
    }
}

/// The first document, if it is a mapping.
pub fn yaml(text: &str) -> Option<Value> {
    serde_saphyr::from_multiple::<Value>(text).ok()?.into_iter().next().filter(Value::is_object)
}

/// A field of a kubeconfig's first user, decoded. It is empty if it is not base64.
pub fn embedded(kubeconfig: &Value, field: &str) -> Option<Vec<u8>> {
    let text = kubeconfig.pointer("/users/0/user")?.get(field)?.as_str()?;
    Some(
        base64::prelude::BASE64_STANDARD
            .decode(text.split_whitespace().collect::<String>())
            .unwrap_or_default(),
    )
}

/// Whether `key` is proved not to be the key of `certificate`.
pub fn is_wrong_key(certificate: &str, key: &str) -> bool {
    let (Ok(certificate), Ok(key)) = (
        CertificateDer::from_pem_slice(certificate.as_bytes()),
        PrivateKeyDer::from_pem_slice(key.as_bytes()),
    ) else {
        return false;
    };
    let pair = CertifiedKey::from_der(vec![certificate], key, &common::api::cryptography());
    matches!(pair, Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typing_mistake_is_not_a_tear() {
        let state = |name: &str, text: &str| state(Path::new(name), text, text.len());
        assert_eq!(state("a.yaml", "kind: Pod"), State::Whole);
        assert_eq!(state("a.yaml", "kind: [Pod\n"), State::Mistaken);
        for torn in ["", "\n", "kind: [Po", "kind: Pod\n\0\0\0\0"] {
            assert_eq!(state("a.yaml", torn), State::Torn, "{torn:?}");
        }
        assert_eq!(state("a.conf", "users: [{user: {token: a}}]\n"), State::Whole);
        assert_eq!(
            state("a.conf", "users:\n- user:\n    client-key-data: LS0tLS1CRUdJTi"),
            State::Torn
        );
        assert_eq!(state("a.crt", "-----BEGIN CERTIFICATE-----\nMIID"), State::Torn);
    }
}
