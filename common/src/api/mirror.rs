//! Keeps a local copy of API objects, through outages and changes of credential.
//!
//! Unlike kube's reflector, it gives no objects at all while the copy may be incomplete or stale.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::{Credential, Error};
use crate::time::Backoff;

/// A whole page is in memory while it is filtered, so this limits the memory that a list takes.
const PAGE_SIZE: u32 = 250;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// A local copy of the objects that a selector matches and `keep` accepts.
pub struct Mirror<'a, K> {
    credential: &'a Credential,
    config: watcher::Config,
    keep: Box<dyn Fn(&K) -> bool + 'a>,
    watch: Option<BoxStream<'static, watcher::Result<Event<K>>>>,
    /// The key is the object's UID.
    objects: BTreeMap<String, K>,
    /// When the list became complete, unless the watch has broken since.
    synced: Option<Instant>,
    /// When the watch last went on after an error.
    resumed: Option<Instant>,
    backoff: Backoff,
    retry_at: Instant,
}

impl<'a, K> Mirror<'a, K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    pub fn new(
        credential: &'a Credential,
        config: watcher::Config,
        keep: impl Fn(&K) -> bool + 'a,
    ) -> Self {
        Self {
            credential,
            config: watcher::Config { page_size: config.page_size.min(Some(PAGE_SIZE)), ..config },
            keep: Box::new(keep),
            watch: None,
            objects: BTreeMap::new(),
            synced: None,
            resumed: None,
            backoff: Backoff::up_to(LONGEST_PAUSE),
            retry_at: Instant::now(),
        }
    }

    /// All the objects, or `None` while the list is partial or the watch is broken.
    pub fn objects(&self) -> Option<impl Iterator<Item = &K>> {
        self.synced.map(|_| self.objects.values())
    }

    /// Waits for a change to [`Self::objects`]. It is safe to cancel, and to call again after an
    /// error, when it backs off and lists again.
    pub async fn changed(&mut self) -> Result<(), Error> {
        let result = self.follow().await;
        if result.is_err() {
            // Retry quickly only if the watch had worked for a while. Otherwise a credential that
            // may list but not watch would list in a tight loop.
            if self.synced.take().is_some_and(|since| since.elapsed() > LONGEST_PAUSE) {
                self.backoff.reset();
            }
            self.watch = None;
            self.retry_at = Instant::now() + self.backoff.pause();
        }
        result
    }

    async fn follow(&mut self) -> Result<(), Error> {
        loop {
            let Some(watch) = &mut self.watch else {
                tokio::time::sleep_until(self.retry_at).await;
                let api = Api::all(self.credential.client().await?);
                self.watch = Some(watcher::watcher(api, self.config.clone()).boxed());
                continue;
            };
            let event =
                watch.next().await.ok_or_else(|| Error::Unreachable("the watch ended".into()))?;
            match event {
                Ok(event) => {
                    if self.apply(event) {
                        return Ok(());
                    }
                }
                // The resource version has expired. That is routine, and kube lists again.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => self.synced = None,
                // On the next poll kube goes on from the last version that it saw.
                Err(error) if self.may_resume(&error) => self.resumed = Some(Instant::now()),
                Err(error) => return Err(cause(error)),
            }
        }
    }

    /// Whether to resume a broken watch without listing again. That is tried once, straight away.
    ///
    /// After an outage etcd may have been restored from a backup, and a watch from a version that it
    /// has not reached yet would report nothing.
    fn may_resume(&self, error: &watcher::Error) -> bool {
        matches!(error, watcher::Error::WatchFailed(_) | watcher::Error::WatchError(_))
            && self.resumed.is_none_or(|last| last.elapsed() > LONGEST_PAUSE)
    }

    /// Returns whether the event changes what [`Self::objects`] gives.
    fn apply(&mut self, event: Event<K>) -> bool {
        let changed = match event {
            Event::Init => {
                self.synced = None;
                self.objects.clear();
                false
            }
            Event::InitDone => {
                self.synced = Some(Instant::now());
                true
            }
            Event::InitApply(mut object) | Event::Apply(mut object) if (self.keep)(&object) => {
                object.meta_mut().managed_fields = None;
                self.objects.insert(object.uid().unwrap_or_default(), object);
                true
            }
            Event::InitApply(object) | Event::Apply(object) | Event::Delete(object) => {
                self.objects.remove(&object.uid().unwrap_or_default()).is_some()
            }
        };
        changed && self.synced.is_some()
    }
}

fn cause(error: watcher::Error) -> Error {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => error.into(),
        watcher::Error::WatchError(status) => kube::Error::Api(status).into(),
        other => Error::Unreachable(other.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    fn pod(uid: &str, name: &str) -> Pod {
        serde_json::from_value(serde_json::json!({"metadata": {"uid": uid, "name": name}})).unwrap()
    }

    fn names(mirror: &Mirror<Pod>) -> Option<Vec<String>> {
        Some(mirror.objects()?.map(ResourceExt::name_any).collect())
    }

    #[tokio::test]
    async fn only_a_whole_list_on_a_working_watch_is_shown() {
        let folder = tempfile::tempdir().unwrap();
        let credential = Credential::new(&Default::default(), folder.path().join("absent"));
        let mut mirror =
            Mirror::new(&credential, Default::default(), |pod: &Pod| pod.name_any() != "other");

        assert!(!mirror.apply(Event::InitApply(pod("1", "a"))));
        assert_eq!(names(&mirror), None);
        assert!(mirror.apply(Event::InitDone));
        assert!(!mirror.apply(Event::Apply(pod("2", "other"))));
        assert_eq!(names(&mirror).unwrap(), ["a"]);

        assert!(mirror.apply(Event::Apply(pod("1", "other"))));
        assert_eq!(names(&mirror), Some(vec![]));

        assert!(matches!(mirror.changed().await, Err(Error::NoCredential(_))));
        assert_eq!(names(&mirror), None);
    }

    #[tokio::test]
    async fn a_watch_that_breaks_off_is_resumed_without_a_new_list() {
        let answer = |body: &str, missing: usize| {
            let length = body.len() + missing;
            format!(
                "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
            )
        };
        let added = |name: &str, version: &str| {
            let metadata =
                serde_json::json!({"uid": name, "name": name, "resourceVersion": version});
            format!("{}\n", serde_json::json!({"type": "ADDED", "object": {"metadata": metadata}}))
        };
        let answers = [
            answer(r#"{"metadata": {"resourceVersion": "5"}, "items": []}"#, 0),
            answer(&added("a", "6"), 100),
            answer(&added("b", "7"), 0),
        ];
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let kubeconfig = tempfile::NamedTempFile::new().unwrap();
        let content = format!(
            "clusters: [{{name: c, cluster: {{server: 'http://{}'}}}}]\n\
             contexts: [{{name: x, context: {{cluster: c}}}}]\ncurrent-context: x",
            listener.local_addr().unwrap()
        );
        std::fs::write(&kubeconfig, content).unwrap();
        let server = std::thread::spawn(move || {
            answers.map(|answer| {
                let (mut stream, _) = listener.accept().unwrap();
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let request: String = lines.take_while(|line| !line.is_empty()).collect();
                stream.write_all(answer.as_bytes()).unwrap();
                request
            })
        });

        let credential = Credential::new(&Default::default(), kubeconfig.path());
        let mut mirror = Mirror::new(&credential, Default::default(), |_: &Pod| true);
        for _ in 0..3 {
            mirror.changed().await.unwrap();
        }
        assert_eq!(names(&mirror).unwrap(), ["a", "b"]);
        let [.., last] = server.join().unwrap();
        assert!(last.contains("watch=true") && last.contains("resourceVersion=6"), "{last}");
    }
}
