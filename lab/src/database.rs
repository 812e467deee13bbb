//! Runs PostgreSQL as a StatefulSet, to check that a power cut loses no committed row.
//!
//! The IDs of the committed rows are kept in this process, which the cut does not reach.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::manifests::{claim, pod, with, workload};
use crate::{Namespace, snapshots, wait};

pub const APP: &str = "postgres";
/// The claim's name, and its size in MiB.
pub const CLAIM: (&str, u64) = ("data-postgres-0", 256);
const USER: u32 = 999;

/// A running PostgreSQL server. Clones share one list of committed rows.
#[derive(Clone)]
pub struct Database<'a> {
    namespace: &'a Namespace<'a>,
    app: &'static str,
    committed: Arc<Mutex<HashSet<String>>>,
    /// Whether a commit waits for the disk. Turning it off proves that lost rows are noticed.
    pub syncs: bool,
}

impl<'a> Database<'a> {
    /// Starts the server on a claim of Relight's default StorageClass.
    pub fn start(namespace: &'a Namespace<'a>) -> Result<Self> {
        Self::start_as(namespace, APP)
    }

    fn start_as(namespace: &'a Namespace<'a>, app: &'static str) -> Result<Self> {
        let template = claim("data", &format!("{}Mi", CLAIM.1));
        let set = workload("StatefulSet", &server(app), 1);
        Self::run(namespace, app, with(set, "spec.volumeClaimTemplates", json!([template])))
    }

    /// Starts the server on a `hostPath`, for a node without Relight.
    pub fn on_host_path(namespace: &'a Namespace<'a>) -> Result<Self> {
        namespace.lab.sh(&format!("install -d -o {USER} /var/lib/postgres"))?;
        let volume = json!({"name": "data", "hostPath": {"path": "/var/lib/postgres"}});
        let pod = with(server(APP), "spec.volumes", json!([volume]));
        Self::run(namespace, APP, workload("StatefulSet", &pod, 1))
    }

    fn run(namespace: &'a Namespace<'a>, app: &'static str, set: Value) -> Result<Self> {
        namespace.lab.import_image(APP)?;
        // An import keeps the machine's one processor so busy that its API server may drop a request.
        let objects = [set];
        wait::until("the API server takes the database", || namespace.apply(&objects))?;
        namespace.await_app(app)?;
        let this = Self { namespace, app, committed: Arc::default(), syncs: true };
        this.query(
            "create table if not exists rows (id uuid primary key default gen_random_uuid())",
        )?;
        Ok(this)
    }

    /// Runs `sql`. It retries, because the server listens before it has replayed its log.
    fn query(&self, sql: &str) -> Result<String> {
        wait::until("PostgreSQL answers", || {
            self.namespace.exec(&self.pod(), &format!("psql -qAtc '{sql}'"))
        })
    }

    fn pod(&self) -> String {
        format!("{}-0", self.app)
    }

    /// The IDs of the rows that have been committed so far.
    pub fn rows(&self) -> HashSet<String> {
        self.committed_ids().clone()
    }

    fn committed_ids(&self) -> MutexGuard<'_, HashSet<String>> {
        self.committed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn committed(&self) -> u64 {
        self.committed_ids().len() as u64
    }

    /// Runs `act` while rows are being inserted, after `first` more have been committed.
    ///
    /// psql prints a row's ID after its commit. The IDs are random, so that a later row cannot
    /// reuse the ID of a lost one.
    pub fn during<T>(&self, first: u64, act: impl FnOnce() -> Result<T>) -> Result<T> {
        let script = format!(
            r"printf '%s\n' 'set synchronous_commit = {};' 'insert into rows default values returning id \watch 0.02' | psql -qAt",
            self.syncs
        );
        let wanted = self.committed() + first;
        let record_id = |line: &str| {
            // A cut can end the output in the middle of an ID.
            if line.len() == 36 {
                self.committed_ids().insert(line.into());
            }
        };
        self.namespace.exec_during(&self.pod(), &script, record_id, || {
            wait::until("rows are being committed", || {
                ensure!(self.committed() >= wanted, "{} of {wanted} are", self.committed());
                Ok(())
            })?;
            act()
        })
    }

    /// Takes a snapshot under load, and starts the server on a restore of it. That must have all rows committed before.
    pub fn through_a_snapshot(self) -> Result<Self> {
        let (namespace, (claim, size)) = (self.namespace, CLAIM);
        let before = self.during(20, || {
            let before = self.rows();
            snapshots::take(namespace, APP, claim).map(|_| before)
        })?;
        namespace.kubectl(&format!("delete statefulset/{APP} pvc/{claim} --cascade=foreground"))?;
        namespace.apply(&[snapshots::restored(claim, &format!("{size}Mi"), APP)])?;
        let restored = Self::start(namespace)?;
        snapshots::delete(namespace, APP)?;
        Ok(Self { committed: Arc::new(Mutex::new(before)), ..restored })
    }

    /// Starts a second server on a restore of `snapshot`, counts the `rows` that it lacks, and removes it.
    pub fn lost_in_snapshot(&self, snapshot: &str, rows: HashSet<String>) -> Result<u64> {
        let (namespace, app) = (self.namespace, "restored");
        let claim = format!("data-{app}-0");
        namespace.apply(&[snapshots::restored(&claim, &format!("{}Mi", CLAIM.1), snapshot)])?;
        let restored = Self::start_as(namespace, app)?;
        let lost = Self { committed: Arc::new(Mutex::new(rows)), ..restored }.lost()?;
        let volume = namespace.volume_of(&claim)?;
        namespace.kubectl(&format!("delete statefulset/{app} pvc/{claim} --cascade=foreground"))?;
        namespace.kubectl(&format!("wait --for=delete pv/{volume} --timeout=200s"))?;
        Ok(lost)
    }

    /// Counts the committed rows that are missing from the table.
    pub fn lost(&self) -> Result<u64> {
        let rows = self.query("select id from rows")?;
        let rows: HashSet<_> = rows.lines().collect();
        Ok(self.committed_ids().iter().filter(|id| !rows.contains(id.as_str())).count() as u64)
    }
}

/// The server's pod. It does not correct the permissions of its data folder, so PostgreSQL refuses
/// to start if a volume driver has changed them.
fn server(app: &str) -> Value {
    let container = json!({
        "name": "main",
        "image": "lab/postgres:1",
        "command": ["sh", "-ec", "test -e $PGDATA || initdb --auth trust --data-checksums; exec postgres -h '*' -k /tmp"],
        "env": [{"name": "PGDATA", "value": "/data/postgres"}, {"name": "PGHOST", "value": "/tmp"}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "readinessProbe": {"tcpSocket": {"port": 5432}, "periodSeconds": 2},
    });
    let user =
        json!({"runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "fsGroup": USER});
    with(with(pod(app), "spec.containers.0", container), "spec.securityContext", user)
}
