//! Makes rustls accept X.509 version 1 client certificates, which MicroK8s issues.
//!
//! rustls parses a client's own certificate for one purpose: to check that it matches the private
//! key. Its parser knows only version 3. It skips that check for a key that does not expose its public
//! key, so this module wraps the key to hide it. A mismatch is still caught, by the server in the
//! handshake. The server's certificate is verified as usual.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, KeyProvider, ring};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};

/// The provider that kube would take by itself.
#[expect(
    deprecated,
    reason = "the other provider would be a second library of cryptography in each executable"
)]
pub fn cryptography() -> CryptoProvider {
    ring::default_provider()
}

/// Call this before making the first client, because kube uses the process's default provider.
pub(super) fn accept_version_1() {
    let provider = CryptoProvider { key_provider: &OpaqueKeys, ..cryptography() };
    // This fails only if an earlier call has installed the provider.
    let _ = provider.install_default();
}

#[derive(Debug)]
struct OpaqueKeys;

impl KeyProvider for OpaqueKeys {
    fn load_private_key(
        &self,
        key: PrivateKeyDer<'static>,
    ) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        Ok(Arc::new(OpaqueKey(ring::sign::any_supported_type(&key)?)))
    }
}

/// Leaves [`SigningKey::public_key`] at its default, which is `None`.
#[derive(Debug)]
struct OpaqueKey(Arc<dyn SigningKey>);

impl SigningKey for OpaqueKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.0.choose_scheme(offered)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}
