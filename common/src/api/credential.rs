//! Makes API clients from a kubeconfig that may be missing at first, or be replaced at any time.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{HeaderValue, USER_AGENT};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tokio::sync::Mutex;

use super::{Error, client_certificate};
use crate::disk::durable::missing_is_fine;
use crate::disk::small_file;
use crate::report::Reporter;
use crate::text;

const SIZE_LIMIT: u64 = 1 << 20;

/// A kubeconfig that is read again on each use.
///
/// A node may join its cluster long after it boots, and its certificate rotates, but kube reads a
/// certificate only once.
#[derive(Clone)]
pub struct Credential {
    reporter: Reporter,
    path: PathBuf,
    /// The last client, with the fingerprint of the files that it was made from.
    cached: Arc<Mutex<Option<(u64, Client)>>>,
}

impl Credential {
    pub fn new(reporter: &Reporter, kubeconfig: impl Into<PathBuf>) -> Self {
        Self { reporter: reporter.clone(), path: kubeconfig.into(), cached: Arc::default() }
    }

    /// A client for the files as they are now. The same client is reused until they change.
    pub async fn client(&self) -> Result<Client, Error> {
        let mut hasher = DefaultHasher::new();
        let kubeconfig = self.read(&mut hasher)?;
        let fingerprint = hasher.finish();

        let mut cached = self.cached.lock().await;
        if let Some((_, client)) = cached.as_ref().filter(|(known, _)| *known == fingerprint) {
            return Ok(client.clone());
        }
        let config = self.configure(kubeconfig).await?;
        client_certificate::accept_version_1();
        let client = Client::try_from(config).map_err(|error| self.invalid(&error))?;
        let client = with_metrics(client, &self.reporter);
        *cached = Some((fingerprint, client.clone()));
        Ok(client)
    }

    /// The server's address and certificate authority, from the kubeconfig's current context.
    pub async fn config(&self) -> Result<Config, Error> {
        self.configure(self.read(&mut DefaultHasher::new())?).await
    }

    async fn configure(&self, kubeconfig: Kubeconfig) -> Result<Config, Error> {
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default())
            .await
            .map_err(|error| self.invalid(&error))?;
        config.connect_timeout = Some(Duration::from_secs(5));
        // The server ends a watch sooner than this, so it only ends one on a dead connection.
        config.read_timeout = Some(Duration::from_secs(330));
        // Callers do their own retries, and must see the 429 with which a disruption budget refuses.
        config.default_retry = false;
        // kube takes HTTPS_PROXY from the environment and then fails, as it is built without proxies.
        config.proxy_url = None;
        // Most daemons use the kubelet's identity, so only this header names them in an audit log.
        let agent = format!("{}/{}", self.reporter.program(), env!("CARGO_PKG_VERSION"));
        config.headers.extend(HeaderValue::try_from(agent).map(|agent| (USER_AGENT, agent)));
        Ok(config)
    }

    fn read(&self, fingerprint: &mut impl Hasher) -> Result<Kubeconfig, Error> {
        self.hash_file(&self.path, fingerprint)?;
        // The parser's message quotes the lines around the mistake, which may hold a key.
        let kubeconfig = Kubeconfig::read_from(&self.path)
            .map_err(|_| self.invalid(&io::Error::other("it is not a valid kubeconfig")))?;
        for file in referenced_files(&kubeconfig) {
            self.hash_file(Path::new(file), fingerprint)?;
        }
        Ok(kubeconfig)
    }

    fn hash_file(&self, path: &Path, fingerprint: &mut impl Hasher) -> Result<(), Error> {
        let content = missing_is_fine(small_file::read(path, SIZE_LIMIT))
            .map_err(|error| self.invalid(&error))?;
        content.ok_or_else(|| Error::NoCredential(path.into()))?.hash(fingerprint);
        Ok(())
    }

    fn invalid(&self, error: &dyn std::error::Error) -> Error {
        Error::BadCredential { path: self.path.clone(), problem: text::causes(error) }
    }
}

/// Records how long each request of `client` takes, except for watches.
fn with_metrics(client: Client, reporter: &Reporter) -> Client {
    if !reporter.has_metrics() {
        return client;
    }
    let (namespace, reporter) = (client.default_namespace().to_owned(), reporter.clone());
    let send = move |request: hyper::Request<Body>| {
        let is_watch = request.uri().query().is_some_and(|query| query.contains("watch=true"));
        let timer = if is_watch { None } else { reporter.start_timer("api-server") };
        let client = client.clone();
        async move {
            let _timer = timer;
            client.send(request).await
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

/// The certificates and keys that the current context names.
fn referenced_files(kubeconfig: &Kubeconfig) -> Vec<&String> {
    let Kubeconfig { current_context, contexts, auth_infos, clusters, .. } = kubeconfig;
    let current = contexts.iter().find(|it| Some(&it.name) == current_context.as_ref());
    let Some(context) = current.and_then(|it| it.context.as_ref()) else { return Vec::new() };
    let users = auth_infos.iter().filter(|it| Some(&it.name) == context.user.as_ref());
    let users = users.flat_map(|it| &it.auth_info);
    let clusters = clusters.iter().filter(|it| it.name == context.cluster);
    let authorities = clusters.flat_map(|it| &it.cluster).map(|it| &it.certificate_authority);
    let own = users.flat_map(|user| [&user.client_certificate, &user.client_key]);
    own.chain(authorities).flatten().collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::testing::check_size_limit;

    const KUBECONFIG: &str = "
clusters: [{name: c, cluster: {server: 'https://127.0.0.1:1'}}]
users:
- {name: u, user: {client-certificate: current.pem, client-key: current.pem}}
- {name: unused, user: {client-certificate: gone.pem}}
contexts: [{name: x, context: {cluster: c, user: u}}]
current-context: x
";

    #[test]
    fn a_missing_file_is_named_and_a_rotated_one_changes_the_fingerprint() {
        let folder = tempfile::tempdir().unwrap();
        let [kubeconfig, pem] =
            ["kubelet.conf", "current.pem"].map(|name| folder.path().join(name));
        let credential = Credential::new(&Reporter::default(), &kubeconfig);
        let fingerprint = || {
            let mut hasher = DefaultHasher::new();
            credential.read(&mut hasher).map(|_| hasher.finish())
        };
        assert!(matches!(fingerprint(), Err(Error::NoCredential(path)) if path == kubeconfig));
        fs::write(&kubeconfig, KUBECONFIG).unwrap();
        assert!(matches!(fingerprint(), Err(Error::NoCredential(path)) if path == pem));
        fs::write(&pem, "first").unwrap();
        let first = fingerprint().unwrap();
        assert_eq!(fingerprint().unwrap(), first);
        fs::write(&pem, "other").unwrap();
        assert_ne!(fingerprint().unwrap(), first);
    }

    #[tokio::test]
    async fn a_damaged_kubeconfig_is_not_quoted() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "users: [{name: u, user: {token: hunter2}").unwrap();
        let error = Credential::new(&Reporter::default(), file.path())
            .client()
            .await
            .err()
            .unwrap()
            .to_string();
        assert!(error.contains("not a valid kubeconfig") && !error.contains("hunter2"), "{error}");
    }

    fn read(file: &Path) -> Result<Kubeconfig, Error> {
        Credential::new(&Reporter::default(), file).read(&mut DefaultHasher::new())
    }

    #[test]
    fn a_kubeconfig_may_have_1_mib() {
        let file = tempfile::NamedTempFile::new().unwrap();
        check_size_limit(file.path(), b"kind: Config", 1 << 20, || read(file.path())).unwrap();
    }
}
