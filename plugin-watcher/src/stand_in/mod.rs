//! `stand-in`: the kubelet's side of registration, with each step printed.

mod handlers;
mod session;
mod step;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{bail, ensure};
use common::disk::durable;
use common::disk::folder_watch::FolderWatch;
use common::kubelet::Kubelet;
use common::legacy::logging::Lasting;
use common::report::Outcome;
use common::systemd::Stop;
use futures::StreamExt;
use futures::future::{AbortHandle, abortable};
use futures::stream::FuturesUnordered;

use self::session::{Session, Stage};
use self::step::Printer;
use crate::cli::StandIn;
use crate::rules::Rules;
use crate::walk::{self, Found, Identity};

const RESCAN: Duration = Duration::from_secs(5);

pub async fn run(kubelet: &Kubelet, options: StandIn) -> anyhow::Result<Outcome> {
    let stop = Stop::listen()?;
    let rules = if options.legacy { Rules::Legacy } else { Rules::Today };
    let stage = Stage {
        rules,
        once: options.once,
        printer: Printer::new(options.output),
        registered: RefCell::default(),
    };
    match stop.or(follow(kubelet, &stage)).await {
        Some(result) => result,
        None if options.once => bail!("stopped before every socket had a verdict"),
        None => Ok(Outcome::Fine),
    }
}

/// Each socket has a session of its own, so its steps keep their order and it delays no other.
async fn follow(kubelet: &Kubelet, stage: &Stage) -> anyhow::Result<Outcome> {
    let (mut watch, mut lasting) = (FolderWatch::default(), Lasting::default());
    let mut known: HashMap<PathBuf, (Identity, AbortHandle)> = HashMap::new();
    let mut sessions = FuturesUnordered::new();
    let mut outcome = Outcome::Fine;
    loop {
        watch.add(durable::parent(&kubelet.pod_resources_socket()));
        let walk = walk::walk(kubelet, Some(&mut watch))?;
        check_no_kubelet(kubelet, &walk.sockets)?;
        lasting.set(walk.errors.into_iter().chain(watch.failure().map(|it| it.to_string())));

        // Departures first, as in the kubelet, so that a successor is no duplicate.
        let present: HashMap<_, _> =
            walk.sockets.iter().map(|found| (&found.path, found.identity)).collect();
        for (path, (_, session)) in
            known.extract_if(|path, (identity, _)| present.get(path) != Some(identity))
        {
            session.abort();
            stage.deregister(&path);
        }
        for found in walk.sockets {
            if !known.contains_key(&found.path) {
                let (path, identity) = (found.path.clone(), found.identity);
                let (session, handle) = abortable(Session { stage, found }.run());
                known.insert(path, (identity, handle));
                sessions.push(session);
            }
        }

        if stage.once && known.is_empty() {
            tracing::warn!("there is no socket in {}", kubelet.plugins_registry().display());
            outcome = Outcome::NeedsAttention;
        }
        let changed = watch.changed(RESCAN);
        tokio::pin!(changed);
        loop {
            if (stage.once && sessions.is_empty()) || stage.printer.is_closed() {
                return Ok(outcome);
            }
            tokio::select! {
                () = &mut changed => break,
                Some(ended) = sessions.next() => outcome = outcome.max(ended.unwrap_or(Outcome::Fine)),
            }
        }
    }
}

/// Two that register the same plugins would steal each other's streams, and one's refusal ends a registrar.
fn check_no_kubelet(kubelet: &Kubelet, sockets: &[Found]) -> anyhow::Result<()> {
    // The folder, or any socket, may be a link into another kubelet's registry.
    let paths = sockets.iter().map(|found| found.path.clone()).chain([kubelet.plugins_registry()]);
    let real: Vec<_> = paths.filter_map(|path| path.canonicalize().ok()).collect();
    let registries = real
        .iter()
        .flat_map(|path| path.ancestors())
        .filter(|folder| folder.ends_with("plugins_registry"));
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
