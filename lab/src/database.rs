//! PostgreSQL as a StatefulSet, and a list of its committed rows that is kept off the node.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::manifests::{claim, pod, with, workload};
use crate::{Namespace, wait};

pub const APP: &str = "postgres";
/// The claim's name, and its size in MiB.
pub const CLAIM: (&str, u64) = ("data-postgres-0", 256);
const POD: &str = "postgres-0";
const USER: u32 = 999;

/// Its copies share one list.
#[derive(Clone)]
pub struct Database<'a> {
    namespace: &'a Namespace<'a>,
    committed: Arc<Mutex<HashSet<String>>>,
    /// Without it a commit does not wait for the disk, which shows that a loss is seen.
    pub syncs: bool,
}

impl<'a> Database<'a> {
    /// On a claim of Relight's default class.
    pub fn start(namespace: &'a Namespace<'a>) -> Result<Self> {
        let template = claim("data", &format!("{}Mi", CLAIM.1));
        let set = workload("StatefulSet", &server(), 1);
        Self::run(namespace, with(set, "spec.volumeClaimTemplates", json!([template])))
    }

    /// On a folder of the node, which needs no driver.
    pub fn on_host_path(namespace: &'a Namespace<'a>) -> Result<Self> {
        namespace.lab.sh(&format!("install -d -o {USER} /var/lib/postgres"))?;
        let volume = json!({"name": "data", "hostPath": {"path": "/var/lib/postgres"}});
        let pod = with(server(), "spec.volumes", json!([volume]));
        Self::run(namespace, workload("StatefulSet", &pod, 1))
    }

    fn run(namespace: &'a Namespace<'a>, set: Value) -> Result<Self> {
        namespace.lab.import_image(APP)?;
        namespace.apply(&[set])?;
        namespace.await_app(APP)?;
        let this = Self { namespace, committed: Arc::default(), syncs: true };
        this.query(
            "create table if not exists rows (id uuid primary key default gen_random_uuid())",
        )?;
        Ok(this)
    }

    /// Waits for the server, which listens before it has replayed its log.
    fn query(&self, sql: &str) -> Result<String> {
        wait::until("PostgreSQL answers", || {
            self.namespace.exec(POD, &format!("psql -qAtc '{sql}'"))
        })
    }

    fn list(&self) -> MutexGuard<'_, HashSet<String>> {
        self.committed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn committed(&self) -> u64 {
        self.list().len() as u64
    }

    /// Does `act` while rows are being inserted, once `first` more have been committed.
    ///
    /// psql prints a row's ID after its commit. The IDs are random, so that no later row can stand in for a lost one.
    pub fn during<T>(&self, first: u64, act: impl FnOnce() -> Result<T>) -> Result<T> {
        let script = format!(
            r"printf '%s\n' 'set synchronous_commit = {};' 'insert into rows default values returning id \watch 0.02' | psql -qAt",
            self.syncs
        );
        let wanted = self.committed() + first;
        let note = |line: &str| {
            // A cut can end the output in the middle of an ID.
            if line.len() == 36 {
                self.list().insert(line.into());
            }
        };
        self.namespace.exec_during(POD, &script, note, || {
            wait::until("rows are being committed", || {
                ensure!(self.committed() >= wanted, "{} of {wanted} are", self.committed());
                Ok(())
            })?;
            act()
        })
    }

    /// How many committed rows are not there.
    pub fn lost(&self) -> Result<u64> {
        let rows = self.query("select id from rows")?;
        let rows: HashSet<_> = rows.lines().collect();
        Ok(self.list().iter().filter(|id| !rows.contains(id.as_str())).count() as u64)
    }
}

/// It does not put the modes of its data folder right, so a volume that changes them keeps it down.
fn server() -> Value {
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
    with(with(pod(APP), "spec.containers.0", container), "spec.securityContext", user)
}
