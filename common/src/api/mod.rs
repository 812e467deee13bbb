//! The API server, through a credential that may be missing, or replaced at any time.

mod client_certificate;
mod event;
mod mirror;
pub mod pods;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper::header::{HeaderValue, USER_AGENT};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde::de::IgnoredAny;
use tokio::sync::Mutex;

pub use self::event::Event;
pub use self::mirror::Mirror;
use crate::durable::missing_is_fine;
use crate::{metrics, program, small_file, text};

const SIZE_LIMIT: u64 = 1 << 20;
/// In a kubeconfig with its aliases written out. A cluster takes about thirty.
const MOST_NODES: usize = 20_000;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} does not exist", .0.display())]
    NoCredential(PathBuf),
    #[error("cannot use the kubeconfig {}: {problem}", path.display())]
    BadCredential { path: PathBuf, problem: String },
    #[error("the API server answered {code}: {message}")]
    Refused { code: u16, message: String },
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
}

impl Error {
    /// Whether an API server that is still starting gives this error. It refuses everybody for a moment.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Refused { .. } | Self::Unreachable(_))
    }

    /// The HTTP status, if the API server answered at all.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            // The server's own message is the one word "Unauthorized".
            kube::Error::Api(status) if status.code == 401 => Self::Refused {
                code: status.code,
                message:
                    "it does not accept the credential, which may have expired or been revoked"
                        .into(),
            },
            kube::Error::Api(status) => {
                Self::Refused { code: status.code, message: status.message }
            }
            other => Self::Unreachable(text::causes(&other)),
        }
    }
}

/// Awaits one request. kube's own time-outs are long enough for a watch, and so no use here.
pub async fn request<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    match metrics::asked("api-server", tokio::time::timeout(REQUEST_TIMEOUT, call)).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(Error::Unreachable(format!("no answer in {REQUEST_TIMEOUT:?}"))),
    }
}

/// A kubeconfig, looked up on each use: a node may join long after it boots, its certificate
/// rotates, and kube reads a certificate only once.
pub struct Credential {
    path: PathBuf,
    /// The last client, with the fingerprint of the files that it was made from.
    cached: Mutex<Option<(u64, Client)>>,
}

impl Credential {
    pub fn new(kubeconfig: impl Into<PathBuf>) -> Self {
        Self { path: kubeconfig.into(), cached: Mutex::default() }
    }

    /// A client for what is on the disk now. It keeps its connections while that stays the same.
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
        let client = Client::try_from(config).map_err(|error| self.bad(&error))?;
        *cached = Some((fingerprint, client.clone()));
        Ok(client)
    }

    /// The server's address and trust, as the kubeconfig's current context has them.
    pub async fn config(&self) -> Result<Config, Error> {
        self.configure(self.read(&mut DefaultHasher::new())?).await
    }

    async fn configure(&self, kubeconfig: Kubeconfig) -> Result<Config, Error> {
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default())
            .await
            .map_err(|error| self.bad(&error))?;
        config.connect_timeout = Some(Duration::from_secs(5));
        // A watch ends by itself before this; one on a connection that died silently does not.
        config.read_timeout = Some(Duration::from_secs(330));
        // Callers back off themselves, and need to hear that a disruption budget said no.
        config.default_retry = false;
        // kube takes HTTPS_PROXY from the environment and then fails, as it is built without proxies.
        config.proxy_url = None;
        // kube sends none, and most of us share the kubelet's identity in an audit log.
        config.headers.extend(user_agent().map(|agent| (USER_AGENT, agent)));
        Ok(config)
    }

    fn read(&self, fingerprint: &mut impl Hasher) -> Result<Kubeconfig, Error> {
        let content = self.add_file(&self.path, fingerprint)?;
        // The parser's message quotes the lines around the mistake, which may hold a key.
        let kubeconfig = stays_small(&content)
            .then(|| Kubeconfig::read_from(&self.path).ok())
            .flatten()
            .ok_or_else(|| {
                self.bad(&io::Error::other("it is not a valid kubeconfig; restore it"))
            })?;
        for file in referenced_files(&kubeconfig) {
            self.add_file(Path::new(file), fingerprint)?;
        }
        Ok(kubeconfig)
    }

    fn add_file(&self, path: &Path, fingerprint: &mut impl Hasher) -> Result<Vec<u8>, Error> {
        let content = missing_is_fine(small_file::read(path, SIZE_LIMIT))
            .map_err(|error| self.bad(&error))?;
        let content = content.ok_or_else(|| Error::NoCredential(path.into()))?;
        content.hash(fingerprint);
        Ok(content)
    }

    fn bad(&self, error: &dyn std::error::Error) -> Error {
        Error::BadCredential { path: self.path.clone(), problem: text::causes(error) }
    }
}

fn user_agent() -> Option<HeaderValue> {
    format!("{}/{}", program::name()?, env!("CARGO_PKG_VERSION")).try_into().ok()
}

/// Within the parser's own limits, which kube keeps, a few lines of aliases can take 100 MiB.
fn stays_small(yaml: &[u8]) -> bool {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_nodes: MOST_NODES, max_total_scalar_bytes: 2 << 20 },
    };
    !yaml.contains(&b'*')
        || serde_saphyr::from_multiple_with_options::<IgnoredAny>(&text::decode(yaml), options)
            .is_ok()
}

/// The certificates and keys that the current context names.
fn referenced_files(kubeconfig: &Kubeconfig) -> impl Iterator<Item = &String> {
    let is_current = |name: &String| Some(name) == kubeconfig.current_context.as_ref();
    let context = kubeconfig.contexts.iter().find(|named| is_current(&named.name));
    let context = context.and_then(|named| named.context.as_ref());
    let users = kubeconfig.auth_infos.iter();
    let user = users
        .filter(move |named| {
            context.is_some_and(|context| context.user.as_ref() == Some(&named.name))
        })
        .filter_map(|named| named.auth_info.as_ref())
        .flat_map(|user| [&user.client_certificate, &user.client_key]);
    let clusters = kubeconfig.clusters.iter();
    let cluster = clusters
        .filter(move |named| context.is_some_and(|context| context.cluster == named.name))
        .filter_map(|named| named.cluster.as_ref())
        .map(|cluster| &cluster.certificate_authority);
    user.chain(cluster).flatten()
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
        let credential = Credential::new(&kubeconfig);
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
        let error = Credential::new(file.path()).client().await.err().unwrap().to_string();
        assert!(error.contains("not a valid kubeconfig") && !error.contains("hunter2"), "{error}");
    }

    fn read(file: &Path) -> Result<Kubeconfig, Error> {
        Credential::new(file).read(&mut DefaultHasher::new())
    }

    #[test]
    fn a_kubeconfig_may_have_1_mib() {
        let file = tempfile::NamedTempFile::new().unwrap();
        check_size_limit(file.path(), b"kind: Config", 1 << 20, || read(file.path())).unwrap();
    }

    #[test]
    fn aliases_and_nesting_cannot_blow_a_kubeconfig_up() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let is_read = |extension: String| {
            fs::write(&file, format!("extensions: [{{name: x, extension: {extension}}}]")).unwrap();
            read(file.path()).is_ok()
        };
        let level = |n: u32| format!(", &a{} [{}]", n + 1, format!("*a{n},").repeat(9));
        let aliases = |levels| format!("[&a0 x{}]", (0..levels).map(level).collect::<String>());
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(is_read(aliases(2)) && is_read(nested(5)));
        assert!(!is_read(aliases(5)) && !is_read(aliases(10)) && !is_read(nested(100_000)));
        assert!(!is_read(format!("[&a {}{}]", "x".repeat(100_000), ", *a".repeat(50))));
    }
}
