//! Client certificates of X.509 version 1, which MicroK8s issues and the API server accepts.
//!
//! rustls parses a client's own certificate for one purpose: to check that it matches the private
//! key. Its parser knows only version 3. It skips that check for a key that does not tell its public
//! half, so we hand it such keys. Nothing is lost but an early error: the server makes the same
//! check in the handshake. The verification of the server's certificate is untouched.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, KeyProvider, ring};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};

/// Has to come before the first client, since kube takes the process's default provider.
#[expect(deprecated, reason = "it is the provider that kube would take anyway")]
pub(super) fn accept_version_1() {
    let provider = CryptoProvider { key_provider: &OpaqueKeys, ..ring::default_provider() };
    // It fails if an earlier call has done it.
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
