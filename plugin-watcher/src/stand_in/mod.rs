//! `stand-in`: plays the kubelet's side of registration, and prints each step.

mod handlers;
mod session;
mod step;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::ensure;
use common::disk::durable;
use common::disk::folder_watch::FolderWatch;
use common::kubelet::Kubelet;
use common::kubelet::plugin_registry::{self, PluginSocket};
use common::report::{OpenProblems, Outcome, Reporter};
use common::systemd::Stop;
use futures::StreamExt;
use futures::future::{AbortHandle, abortable};
use futures::stream::FuturesUnordered;

use self::session::{Session, Shared};
use crate::cli::StandIn;
use crate::look;

const RESCAN_INTERVAL: Duration = Duration::from_secs(5);

pub async fn run(
    reporter: &Reporter,
    kubelet: &Kubelet,
    options: StandIn,
) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let shared = Shared { options, is_closed: Cell::new(false), registered: RefCell::default() };
    let result = stop.or(follow(kubelet, &shared, reporter.open_problems())).await;
    result.unwrap_or_else(|| Outcome::stopped(options.once, "every socket had a verdict"))
}

/// Each socket has a session of its own, so its steps keep their order and it delays no other.
async fn follow(
    kubelet: &Kubelet,
    shared: &Shared,
    mut open: OpenProblems,
) -> anyhow::Result<Outcome> {
    let mut watch = FolderWatch::default();
    let mut known: HashMap<_, AbortHandle> = HashMap::new();
    let mut sessions = FuturesUnordered::new();
    let mut outcome = Outcome::Fine;
    loop {
        let scan = plugin_registry::scan_all(kubelet, Some(&mut watch))?;
        check_no_kubelet(kubelet, &scan.sockets)?;
        open.set(look::scan_problems(&scan).into_iter().chain(watch.failure()));

        // Removals come first, as in the kubelet, so that a plugin's new socket is not a duplicate.
        let present: HashSet<_> = scan.sockets.iter().map(look::key).collect();
        for ((path, _), session) in known.extract_if(|key, _| !present.contains(key)) {
            session.abort();
            shared.deregister(&path);
        }
        for found in scan.sockets {
            known.entry(look::key(&found)).or_insert_with(|| {
                let (session, handle) = abortable(Session { shared, found }.run());
                sessions.push(session);
                handle
            });
        }

        if shared.options.once && known.is_empty() {
            tracing::warn!("there is no socket in {}", kubelet.plugins_registry().display());
            outcome = Outcome::NeedsAttention;
        }
        let mut changed = std::pin::pin!(watch.changed(RESCAN_INTERVAL));
        loop {
            if (shared.options.once && sessions.is_empty()) || shared.is_closed.get() {
                return Ok(outcome);
            }
            tokio::select! {
                () = &mut changed => break,
                Some(ended) = sessions.next() => outcome = outcome.max(ended.unwrap_or(Outcome::Fine)),
            }
        }
    }
}

/// Fails if a real kubelet has these plugins. The stand-in would take over its streams, and a refusal
/// from the stand-in would make a registrar exit.
fn check_no_kubelet(kubelet: &Kubelet, sockets: &[PluginSocket]) -> anyhow::Result<()> {
    // The folder, or any socket, may be a link into another kubelet's registry.
    let paths = sockets.iter().map(|found| found.path.clone()).chain([kubelet.plugins_registry()]);
    let real: Vec<_> = paths.filter_map(|path| path.canonicalize().ok()).collect();
    let folders = real.iter().flat_map(|path| path.ancestors());
    let registries = folders.filter(|folder| folder.ends_with("plugins_registry"));
    let roots: HashSet<_> = registries.map(durable::parent).chain([kubelet.root()]).collect();
    for kubelet in roots.into_iter().map(Kubelet::at) {
        let root = kubelet.root().display();
        ensure!(
            !kubelet.is_running()?,
            "a kubelet runs in {root}; give stand-in a folder of its own with --kubelet-root"
        );
    }
    Ok(())
}
